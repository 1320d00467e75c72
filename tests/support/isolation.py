"""An environment in which nothing reaches a user's own services, or anything off this machine."""

import os

from keepbest.services.addresses import keep_libraries_quiet


def isolate():
    for name in [name for name in os.environ if name.startswith(("AWS_", "KEEPBEST_", "MLFLOW_", "PREFECT_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="keepbest-test",
        AWS_SECRET_ACCESS_KEY="keepbest-test-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        PREFECT_PROFILES_PATH="/nonexistent/profiles.toml",
        KERAS_BACKEND="torch",
    )
    keep_libraries_quiet()
