"""Ways in which S3 and its look-alikes differ from the plainest case."""

import hashlib

import pytest
import urllib3
from botocore import exceptions as boto

from keepbest.store.backends.s3 import S3Backend

pytestmark = pytest.mark.on("s3")


@pytest.mark.parametrize(
    "fault",
    [
        boto.ClientError(
            {"Error": {"Code": "ThrottlingException"}, "ResponseMetadata": {"HTTPStatusCode": 400}}, "Get"
        ),
        urllib3.exceptions.SSLError("bad record mac"),
        boto.CredentialRetrievalError(provider="container-role", error_msg="timed out"),
    ],
    ids=["throttled", "TLS", "credentials"],
)
def test_a_passing_fault_is_tried_again(bucket, fault):
    backend, faults = S3Backend(), [fault]
    backend.write(f"{bucket}/file", [b"whole"])

    def once(**_):
        if faults:
            raise faults.pop()

    backend._bulk()._client.meta.events.register("before-call.s3.GetObject", once)
    assert (
        backend.read_into(f"{bucket}/file", [buffer := memoryview(bytearray(5))]) and buffer == b"whole" and not faults
    )


@pytest.mark.parametrize("setting", ["when_supported", "when_required"])
def test_an_upload_can_be_checked_by_the_server_whatever_the_checksum_setting(bucket, monkeypatch, setting):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
    backend, sent = S3Backend(), {}
    events = backend._bulk()._client.meta.events
    events.register("before-send.s3.PutObject", lambda request, **_: sent.update(request.headers))
    backend.write(f"{bucket}/file", [b"who", b"le"])
    is_signed = sent["X-Amz-Content-SHA256"] == hashlib.sha256(b"whole").hexdigest().encode()
    assert is_signed != any("crc32" in name.lower() for name in sent)


@pytest.mark.parametrize(
    ("name", "pages"), [("fast--usw2-az1--x-s3", [["7", "9"], ["8", "3"]]), ("plain", [[], [".hidden"], ["3", "7"]])]
)
def test_the_first_name_is_found_in_pages_that_are_unordered_or_empty(monkeypatch, name, pages):
    backend = S3Backend()

    def list_objects(method, ContinuationToken=0, **request):
        keys = [{"Key": f"journal/{key}"} for key in pages[ContinuationToken]]
        following = ContinuationToken + 1
        return {"Contents": keys, "IsTruncated": following < len(pages), "NextContinuationToken": following}

    monkeypatch.setattr(backend.fs, "call_s3", list_objects)
    assert backend.first_names(f"s3://{name}/journal", r"\d")[0] == "3"
