"""A folder of runs. Each is one JSON file that appears whole or not at all, and is never rewritten."""

import errno
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile

from actlab.common.files import write_text
from actlab.common.wording import slug
from actlab.errors import UsageError
from actlab.lab.provenance.digests import UNKNOWN, content, short_hash
from actlab.lab.spec import RunSpec, now
from actlab.results import NewerFormatError, Record, Study


class Store:
    """The runs of a folder and of the folders directly in it. With no folder, runs stay in memory.

    `changed` names an input of a stored run that is no longer as it was, if there is one.
    """

    def __init__(
        self, folder: Path | None, changed: Callable[[Mapping[str, str]], str | None] | None = None
    ) -> None:
        self.folder, self.changed = folder, changed or (lambda inputs: None)
        self.by_key: dict[str, list[Record]] = defaultdict(list)
        self.unreadable: list[Path] = []
        self._loaded: set[Path] = set()
        for file in self._files("*.json"):
            self._load(file)

    def _files(self, pattern: str) -> list[Path]:
        files = chain(self.folder.glob(pattern), self.folder.glob(f"[!.]*/{pattern}")) if self.folder else ()
        return sorted((file for file in files if not file.name.startswith(".")), key=str)

    def _load(self, file: Path) -> None:
        self._loaded.add(file)
        try:
            record = Record.from_json(file.read_bytes())
            self.by_key[record.key].append(record)
        except NewerFormatError as error:
            raise NewerFormatError(f"{file}: {error}") from None
        except (OSError, UsageError):
            self.unreadable.append(file)

    def _free_name(self, run: RunSpec | Record) -> Path:
        """The first unused file name for this run. Reads the files that other processes have added for it."""
        assert self.folder
        stem = f"{slug(run.arm)}-{run.phase}-{run.seed}-{run.key}"
        stem += "-error" if isinstance(run, Record) and run.status == "error" else ""
        for number in count(1):
            file = self.folder / (f"{stem}.json" if number == 1 else f"{stem}-{number}.json")
            if file not in self._loaded:
                if not file.exists():
                    break
                self._load(file)
        return file

    def reusable(self, key: str) -> Record | None:
        """Of several records of one run the earliest counts, so that running again cannot improve a score."""
        sound = (r for r in self.by_key.get(key, ()) if r.status != "error" and not self.changed(r.inputs))
        return min(sound, key=lambda record: record.created, default=None)

    def find(self, run: RunSpec | Record) -> Record | None:
        """The stored result of this run, even if another process has only just written it. Never an error."""
        if not (found := self.reusable(run.key)) and self.folder:
            self._free_name(run)
            return self.reusable(run.key)
        return found

    def all_reusable(self) -> list[Record]:
        return [record for key in self.by_key if (record := self.reusable(key))]

    def check_writable(self) -> None:
        if self.folder:
            with writing(self.folder), TemporaryFile(dir=self.folder):
                pass

    def add(self, record: Record, *, even_if_stored: bool = False) -> Record:
        """Store a run, and give back the record that counts: another process may have been first."""
        while self.folder:
            file = self._free_name(record)
            if not even_if_stored and (first := self.reusable(record.key)):
                return first
            with writing(self.folder), suppress(FileExistsError):
                self._loaded.add(write_text(file, record.to_json(), overwrite=False))
                break
        self.by_key[record.key].append(record)
        return record

    def discard(self, key: str) -> None:
        self.by_key.pop(key, None)
        for file in self._files(f"*-{key}*.json"):
            file.unlink(missing_ok=True)

    def mark_used(self, records: list[Record], study: Study) -> None:
        """Note that a command reused these runs: they are current again, which their own files cannot say."""
        if self.folder:
            note = {"time": now(), "study": vars(study), "keys": [_version(r.key, r) for r in records]}
            with writing(self.folder):
                write_text(
                    self.folder / f"{short_hash([study.arms, records[0].setup])[:12]}.reused",
                    json.dumps(note),
                )

    def history(self) -> tuple[list[Record], int]:
        """Each run with the study that last asked for it, newest first; and how many files were copies."""
        latest: dict[str, tuple[str, Record]] = {}
        copies = 0
        for key, records in self.by_key.items():
            sound = sorted((r for r in records if r.status != "error"), key=lambda record: record.created)
            errors = [
                r for r in records if r.status == "error" and (not sound or r.created > sound[-1].created)
            ]
            for record in sound + sorted(errors, key=lambda record: record.created)[-1:]:
                if latest.setdefault(_version(key, record), (record.created, record))[1] is not record:
                    copies += record.status != "error"
        for file in self._files("*.reused"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                note = json.loads(file.read_bytes())
                study = Study(**note["study"])
                for key in latest.keys() & note["keys"]:
                    if note["time"] > latest[key][0]:
                        latest[key] = note["time"], replace(latest[key][1], study=study)
        return [
            record for _, record in sorted(latest.values(), key=lambda pair: pair[0], reverse=True)
        ], copies


def _version(key: str, record: Record) -> str:
    """Tells apart the records of one run that were made from different inputs."""
    states = [
        content(s) if name.startswith("file:") and UNKNOWN not in s else s
        for name, s in record.inputs.items()
    ]
    return key + short_hash(sorted(states)) if states else key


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


def new_folder(name: str) -> Path:
    """An unused folder name under runs/."""
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())
