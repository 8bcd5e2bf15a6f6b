"""Downloads, against a server of the test's own on loopback."""

import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from actlab import UsageError
from actlab.data import messages
from actlab.data.images import download, load_images
from actlab.data.images.download import sources as real_sources

TRAIN, TEST, ARCHIVE = "train-00000-of-00001.parquet", "test-00000-of-00001.parquet", "cifar-10-binary.tar.gz"


def published(images, labels):
    """Ten images as the two sources would publish them: five to train on and five to test."""
    files = {}
    for name, rows in ((TRAIN, slice(0, 5)), (TEST, slice(5, 10))):
        cells, table = [], BytesIO()
        for image in images[rows]:
            Image.fromarray(image).save(file := BytesIO(), "PNG")
            cells.append({"bytes": file.getvalue(), "path": None})
        padding = np.random.default_rng(0).bytes(100_000).hex()  # Several chunks long.
        pq.write_table(pa.table({"img": cells, "label": labels[rows]}, metadata={"": padding}), table)
        files[name] = table.getvalue()
    records = np.column_stack([labels, images.transpose(0, 3, 1, 2).reshape(10, -1)]).astype(np.uint8)
    batches = {f"data_batch_{n + 1}.bin": records[n] for n in range(5)} | {"test_batch.bin": records[5:]}
    with tarfile.open(fileobj=(file := BytesIO()), mode="w:gz") as archive:
        for name, batch in batches.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = batch.size
            archive.addfile(member, BytesIO(batch.tobytes()))
    return files | {ARCHIVE: file.getvalue()}


@pytest.fixture
def host(monkeypatch, noise, contents):
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    images, labels = noise(10), np.arange(10) % 5
    files, finished = published(images, labels), threading.Event()
    host = SimpleNamespace(
        faults={}, requests=[], ranges=True, starts=[], train=contents(images[:5], labels[:5])
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rsplit("/", 1)[1]
            host.requests.append(name)
            fault = host.faults.get(name)
            if isinstance(fault, list):  # One for each attempt.
                fault = fault.pop(0) if fault else None
            if fault == "hang up":
                return
            body = b"<html>Sign in</html>" if fault == "page" else files[name]
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if host.ranges else 0
            host.starts.append(start)
            body = body[start:]
            self.send_response({"missing": 404, "busy": 503}.get(fault, 206 if start else 200))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) * 2 // 3] if fault in ("cut", "stall") else body)
            if fault == "stall":
                finished.wait(20)

        def log_message(self, *_):
            pass

    def local(file):
        path = urlsplit(file.url).path
        checksum = sha256(files[path.rsplit("/", 1)[1]]).hexdigest()
        return file._replace(
            url=f"http://127.0.0.1:{server.server_port}{path}", checksum=f"sha256:{checksum}"
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            download, "sources", lambda name: [list(map(local, s)) for s in real_sources(name)]
        )
        yield host
        finished.set()
        server.shutdown()


def cached():
    folder = download.cached_path("cifar10").parent
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")


def test_downloads_once_with_progress_on_stderr(host, capsys, contents, monkeypatch):
    monkeypatch.setattr(messages, "PROGRESS_SECONDS", 0)
    data = load_images("cifar10")
    assert (data.name, data.builtin) == ("cifar10", True)
    assert contents(data.train.pixels, data.train.labels) == host.train
    out, err = capsys.readouterr()
    assert out == ""
    assert "100%" in err
    assert load_images("cifar10").fingerprint == data.fingerprint
    assert load_images("cifar10", 16).train.pixels.shape == (5, 16, 16, 3)
    assert (host.requests, cached()) == ([TRAIN, TEST], ["cifar10.npz"])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("page", "checksum"),
        ("missing", "404"),
        ("cut", "cut off"),
        ("stall", "nothing came for 0.3 s"),
        ("hang up", "no connection"),
    ],
)
def test_a_failing_source_gives_way_to_the_next(host, capsys, monkeypatch, contents, fault, reason):
    if fault == "stall":
        monkeypatch.setattr(download, "STALL_SECONDS", 0.3)
    host.faults[TRAIN] = fault
    data = load_images("cifar10")
    assert contents(data.train.pixels, data.train.labels) == host.train
    assert reason in capsys.readouterr().err
    attempts = 1 if fault in ("page", "missing") else 3
    assert (host.requests, cached()) == ([TRAIN] * attempts + [ARCHIVE], ["cifar10.npz"])


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["hang up", "busy", "cut"])
def test_a_dropped_download_is_retried(host, contents, fault, ranges):
    host.faults[TRAIN], host.ranges = ["cut", fault], ranges
    data = load_images("cifar10")
    assert contents(data.train.pixels, data.train.labels) == host.train
    assert host.requests == [TRAIN] * 3 + [TEST]
    assert (host.starts[-2] > 0) == ranges


def test_when_all_fail_only_good_files_stay(host):
    host.faults = {TEST: "cut", ARCHIVE: "page"}
    with pytest.raises(UsageError, match=r"(?s)--data.*--quick.*cut off.*checksum"):
        load_images("cifar10")
    assert cached() == [TRAIN]
    (download.cached_path("cifar10").with_suffix(".download") / "source0/tmp_half").write_text("killed")
    host.faults, host.requests[:] = {}, []
    load_images("cifar10")
    assert (host.requests, cached()) == ([TEST], ["cifar10.npz"])


def test_a_damaged_cache_is_replaced(host):
    fingerprint = load_images("cifar10").fingerprint
    path = download.cached_path("cifar10")
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)
    assert load_images("cifar10").fingerprint == fingerprint
    assert host.requests == [TRAIN, TEST] * 2


def test_callers_at_once_share_one_download(host):
    with ThreadPoolExecutor(3) as pool:
        assert len({data.fingerprint for data in pool.map(load_images, ["cifar10"] * 3)}) == 1
    assert host.requests == [TRAIN, TEST]


def test_an_unusable_cache_names_its_setting(host, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ACTLAB_CACHE", str(tmp_path / "file"))
    with pytest.raises(UsageError, match="ACTLAB_CACHE"):
        load_images("cifar10")


def test_too_large_a_size_is_refused_before_downloading():
    with pytest.raises(UsageError, match="--image-size 218 or less"):
        load_images("cifar100", 512)


def test_a_mirror_replaces_the_hub(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1/")
    assert real_sources("cifar100")[0][0].url.startswith(
        "http://127.0.0.1:1/datasets/uoft-cs/cifar100/resolve/"
    )
