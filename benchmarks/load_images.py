"""Times `load_images` on each form of CIFAR-10 and on large photos, beside a plain Pillow loop.

    python benchmarks/load_images.py CIFAR_BINARY_FOLDER WORK_FOLDER [CASE...]

The first run writes the forms into WORK_FOLDER (about 1.5 GB). Files are read from the page cache.
Each form of the whole set must come back recognised as CIFAR-10.
"""

import pickle
import shutil
import sys
import tarfile
import time
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from actlab.data.images import load_images

TRAIN = [f"data_batch_{number}" for number in range(1, 6)]
PARTS = {"train": TRAIN, "test": ["test_batch"]}


def records(source, names):
    return np.concatenate([np.fromfile(source / f"{name}.bin", np.uint8) for name in names]).reshape(-1, 3073)


def images(rows):
    return rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def png(image):
    Image.fromarray(image).save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def write_pickles(source, path):
    path.mkdir()
    for name in (*TRAIN, "test_batch"):
        rows = records(source, [name])
        batch = {"labels": rows[:, 0].tolist(), "data": rows[:, 1:].copy()}
        (path / name).write_bytes(pickle.dumps(batch, 4))


def write_archive(source, path):
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        archive.add(source, "cifar-10-batches-bin")


def write_npz(source, path):
    rows = {part: records(source, names) for part, names in PARTS.items()}
    np.savez(
        path, **{f"x_{p}": images(r) for p, r in rows.items()}, **{f"y_{p}": r[:, 0] for p, r in rows.items()}
    )


def write_parquet(source, path):
    path.mkdir()
    for part, names in PARTS.items():
        rows = records(source, names)[::-1]
        table = pa.table({"img": [{"bytes": png(image)} for image in images(rows)], "label": rows[:, 0]})
        pq.write_table(table, path / f"{part}.parquet", row_group_size=100)


def write_folders(source, path):
    for part, names in PARTS.items():
        for label in range(10):
            (path / part / str(label)).mkdir(parents=True)
        rows = records(source, names)
        for number, (label, image) in enumerate(zip(rows[:, 0], images(rows), strict=True)):
            (path / part / str(label) / f"{number}.png").write_bytes(png(image))


def write_zip(source, path):
    shutil.make_archive(path.with_suffix(""), "zip", path.with_suffix(""))


def write_photos(source, path):
    """12-megapixel JPEG files of a camera's size: mosaics of CIFAR's images, scaled up."""
    tiles = images(records(source, TRAIN[:1]))
    for number in range(40):
        mosaic = tiles[200 * number :][:1728].reshape(36, 48, 32, 32, 3).swapaxes(1, 2).reshape(1152, 1536, 3)
        (path / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mosaic).resize((4000, 3000)).save(
            path / str(number % 2) / f"{number}.jpg", quality=90
        )


WRITERS = {
    "pickles": write_pickles,
    "cifar.tar.gz": write_archive,
    "cifar.npz": write_npz,
    "parquet": write_parquet,
    "folders": write_folders,
    "folders.zip": write_zip,
    "photos": write_photos,
}


def plain_pillow(folder):
    files = sorted(folder.glob("*/*"))
    return np.stack([Image.open(f).convert("RGB").resize((32, 32), Image.Resampling.BILINEAR) for f in files])


def seconds(function, path):
    start = time.perf_counter()
    result = function(path)
    return time.perf_counter() - start, result


def main():
    source, work = map(Path, sys.argv[1:3])
    work.mkdir(parents=True, exist_ok=True)
    for name, write in WRITERS.items():
        if not (work / name).exists():
            write(source, work / name)
    for case in sys.argv[3:] or ["binary", *WRITERS, "folders/train"]:
        path = source if case == "binary" else work / case
        took, data = seconds(load_images, path)
        line = f"{case:14} {len(data.train) + len(data.test or ()):7,} images {took:6.2f} s"
        if case in ("photos", "folders/train"):
            line += f"   plain Pillow {seconds(plain_pillow, path)[0]:6.2f} s"
        elif not data.builtin:
            raise SystemExit(f"{case} was not recognised as CIFAR-10")
        print(line, flush=True)


if __name__ == "__main__":
    main()
