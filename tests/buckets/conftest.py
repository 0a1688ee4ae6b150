import types

import fsspec
import pytest

from seqio_vocabs.core.once import once
from seqio_vocabs.core.storage import buckets, systems
from tests.buckets import servers, stores
from tests.buckets.proxy import Proxy, write_certificate
from tests.cache.conftest import build, cache, in_own_folder, runner, texts  # noqa: F401


@pytest.fixture(scope="session")
def proxies(tmp_path_factory):
    if not servers.has_only_loopback():
        pytest.skip("This needs a network with only loopback, as `make test-buckets` makes.")
    certificate = write_certificate(tmp_path_factory.mktemp("proxy") / "certificate.pem")
    with servers.running() as ports, Proxy(ports["gs"], certificate) as gs, Proxy(ports["s3"]) as s3:
        yield {"gs": gs, "s3": s3}


@pytest.fixture
def waits(monkeypatch):
    """No one waits before trying a request again. Gives the seconds that our own code would have waited."""
    seconds = []

    async def skip(*_):
        pass

    monkeypatch.setattr("gcsfs.retry.asyncio", types.SimpleNamespace(sleep=skip))
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr(buckets, "sleep", seconds.append)
    return seconds


@pytest.fixture
def make_bucket(proxies, waits, monkeypatch):
    for name, value in stores.environment({scheme: proxy.server_port for scheme, proxy in proxies.items()}).items():
        monkeypatch.setenv(name, value)
    made = []

    def make(scheme):
        proxies[scheme].reset()
        made.append(stores.Bucket(scheme, proxies[scheme].upstream, proxies[scheme]))
        return made[-1]

    yield make
    for bucket in made:
        bucket.proxy.past_buckets.append(bucket.name)


@pytest.fixture
def settings(monkeypatch):
    """Gives a scheme other settings of fsspec's, and the test connections of its own."""
    connect = systems._connect.__wrapped__

    def change(scheme, **options):
        monkeypatch.setitem(fsspec.config.conf, scheme, options)
        monkeypatch.setattr(systems, "_connect", once(connect))

    monkeypatch.setattr(systems, "_connect", once(connect))
    return change


@pytest.fixture(params=["gs", "s3"])
def bucket(request, make_bucket):
    return make_bucket(request.param)


@pytest.fixture
def google(make_bucket, monkeypatch):
    """A bucket that clients take for Google's own, so that TensorFlow reaches it too."""
    bucket = make_bucket("gs")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{bucket.proxy.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("CURL_CA_BUNDLE", bucket.proxy.certificate)
    return bucket
