"""A folder of runs. Each is one JSON file that appears whole or not at all, and is never rewritten."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path

from actlab.common.wording import slug
from actlab.errors import UsageError
from actlab.results import NewerFormatError, Record, Study


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def identity(record: Record) -> str:
    """What the runs of one arm share: the key of the record without its seed."""
    return replace(record, seed=0).key


class Store:
    """The runs of a folder and of the folders directly in it, by key. With no folder, runs stay in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.records: dict[str, Record] = {}
        self.unreadable: list[Path] = []
        self.copies = 0
        """Files that hold a run which another file holds too."""
        for file in self._files("*.json"):
            if record := _read(file):
                self._keep(record)
            else:
                self.unreadable.append(file)

    def _files(self, pattern: str) -> list[Path]:
        if self.folder is None:
            return []
        files = chain(self.folder.glob(pattern), self.folder.glob(f"[!.]*/{pattern}"))
        return sorted((file for file in files if not file.name.startswith(".")), key=str)

    def _keep(self, record: Record) -> Record:
        # Of two records of one run the earlier counts, so that running again cannot improve a score.
        held = self.records.setdefault(key := record.key, record)
        if held is not record:
            self.copies += "error" not in (held.status, record.status)
            if held.status == "error":
                better = record.status != "error" or record.created > held.created
            else:
                better = record.status != "error" and record.created < held.created
            if better:
                self.records[key] = record
        return self.records[key]

    def find(self, wanted: Record) -> Record | None:
        """The stored result of this run, even if another process has only just written it. Never an error."""
        record = self.records.get(key := wanted.key)
        if (record is None or record.status == "error") and self.folder:
            fresh = _read(self.folder / f"{_stem(wanted)}.json")
            record = self._keep(fresh) if fresh and fresh.key == key else record
        return record if record and record.status != "error" else None

    def check_writable(self) -> None:
        if self.folder:
            with _draft(self.folder, ""):
                pass

    def add(self, record: Record) -> Record:
        """Store a run, and give back the record that counts: another process may have been first."""
        if self.folder is None:
            return self._keep(record)
        stem = _stem(record) + ("-error" if record.status == "error" else "")
        with _draft(self.folder, record.to_json()) as draft:
            for attempt in count(1):
                file = self.folder / (f"{stem}.json" if attempt == 1 else f"{stem}-{attempt}.json")
                if _publish(draft, file):
                    break
                if record.status != "error" and (first := _read(file)) and first.key == record.key:
                    return self._keep(first)
        return self._keep(record)

    def mark_used(self, records: list[Record], study: Study) -> None:
        """Note that a command reused these runs: they are current again, which their own files cannot say."""
        if self.folder:
            keys = [record.key for record in records]
            name = hashlib.sha256(json.dumps([study.arms, records[0].setup]).encode()).hexdigest()[:12]
            with _draft(
                self.folder, json.dumps({"time": now(), "study": vars(study), "keys": keys})
            ) as draft:
                draft.replace(self.folder / f"{name}.reused")

    def history(self) -> list[Record]:
        """Each run with the study that last asked for it, those asked for most recently first."""
        latest = {key: (record.created, record) for key, record in self.records.items()}
        for file in self._files("*.reused"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                note = json.loads(file.read_bytes())
                study = Study(**note["study"])
                for key in latest.keys() & note["keys"]:
                    if note["time"] > latest[key][0]:
                        latest[key] = note["time"], replace(self.records[key], study=study)
        return [record for _, record in sorted(latest.values(), key=lambda pair: pair[0], reverse=True)]


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Makes the folder, and turns a failure to write there into a message."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space and run again: stored runs are kept." if full else "Choose another folder."
        raise UsageError(f"Cannot write to {str(folder)!r}: {error.strerror}. {fix}") from error


@contextmanager
def _draft(folder: Path, text: str) -> Iterator[Path]:
    """A hidden file that holds `text` on disk, to be given its real name in one step."""
    draft = folder / f".{uuid.uuid4().hex}.tmp"
    with writing(folder):
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def _stem(record: Record) -> str:
    return f"{slug(record.arm)}-{record.phase}-{record.seed}-{record.key}"


def _read(file: Path) -> Record | None:
    try:
        return Record.from_json(file.read_bytes())
    except NewerFormatError as error:
        raise NewerFormatError(f"{file}: {error}") from None
    except (OSError, UsageError):
        return None


def _publish(draft: Path, file: Path) -> bool:
    """Give the draft this name, unless the name is taken."""
    try:
        file.hardlink_to(draft)
    except FileExistsError:
        return False
    except OSError:  # no hard links here: exFAT, and most mounted buckets and drives
        if file.exists():
            return False
        draft.rename(file)
    return True
