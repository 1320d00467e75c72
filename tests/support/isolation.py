"""An environment in which nothing reaches a user's own services, or anything off this machine."""

import json
import os

from keepbest.tracking.servers.addresses import keep_libraries_quiet


def google_account(url):
    """One that asks nobody for a token."""
    blank = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    return json.dumps(blank | {"gcs_base_url": url, "disable_oauth": True})


def isolate():
    prefixes = ("AWS_", "AZURE_", "GOOGLE_", "KEEPBEST_", "MLFLOW_", "PREFECT_", "RAY_", "SLURM_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="keepbest-test",
        AWS_SECRET_ACCESS_KEY="keepbest-test-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        # Without a key, each of these clients would ask its cloud's metadata address for one.
        AZURE_STORAGE_ACCOUNT_NAME="keepbest",
        AZURE_STORAGE_ACCOUNT_KEY="a2VlcGJlc3QtdGVzdC1zZWNyZXQ=",
        AZURE_STORAGE_ENDPOINT="http://127.0.0.1:1/keepbest",
        AZURE_MSI_ENDPOINT="http://127.0.0.1:1",
        GOOGLE_SERVICE_ACCOUNT_KEY=google_account("http://127.0.0.1:1"),
        GCE_METADATA_HOST="127.0.0.1:1",
        GCE_METADATA_IP="127.0.0.1:1",
        PREFECT_PROFILES_PATH="/nonexistent/profiles.toml",
        HF_HUB_OFFLINE="1",  # On a CPU with AVX512-BF16, importing bitsandbytes would fetch a kernel from the hub.
        KERAS_BACKEND="torch",
    )
    keep_libraries_quiet()
