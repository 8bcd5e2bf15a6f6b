"""A runner as bytes, with the user's code inside, for a worker that cannot import it."""

import pickle
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle

from actlab.errors import UsageError
from actlab.lab.function import FunctionTask
from actlab.lab.jobs import Runner
from actlab.lab.source import is_users


def pack(runner: Runner, with_neighbours: bool = False) -> bytes:
    """`with_neighbours` adds the modules from the function's folder, which another machine may not have."""
    modules = _modules(runner.task, with_neighbours) if isinstance(runner.task, FunctionTask) else []
    modules = [each for each in modules if each.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(runner))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"Cannot send your function to a worker: {error}. Create that object inside the function, "
            "or run on one local device with --device."
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _modules(task: FunctionTask, with_neighbours: bool) -> list[ModuleType]:
    def travels(name: str, module: ModuleType) -> bool:
        file = vars(module).get("__file__")
        near = with_neighbours and file and task.folder and Path(file).is_relative_to(task.folder)
        return bool(name == task.module or near) and name == module.__name__ and is_users(name)

    loaded = list(sys.modules.items())
    return [module for name, module in loaded if isinstance(module, ModuleType) and travels(name, module)]
