"""Run by every Python that `steadyloader run` starts, through PYTHONPATH.

It must be cheap, import no torch, and do no harm in any Python 3, with or without steadyloader.
"""

import contextlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_TORCH_LOADER = "torch.utils.data.dataloader"


def _patch(module: object) -> None:
    """Put the engine behind torch's loader. Whatever goes wrong, `import torch` must go on."""
    try:
        from steadyloader.installation import patch, uninstall
    except (ImportError, SyntaxError, TypeError):  # the last two in an old Python
        _say("not installed for " + sys.executable + ", which will use torch's own loader")
        return
    except Exception as error:
        _say("cannot start here (" + repr(error) + "), so torch's own loader is used")
        return
    try:
        patch(vars(module)["DataLoader"])
        if "STEADYLOADER_MAILBOX" in os.environ:
            from steadyloader.commands.inject.entry import watch_for_loaders

            watch_for_loaders()
    except Exception as error:
        uninstall()
        _say("cannot start here (" + repr(error) + "), so torch's own loader is used")


def _say(message: str) -> None:
    with contextlib.suppress(Exception):  # pythonw has no standard error
        sys.stderr.write("steadyloader: " + message + "\n")


class _AfterImport:
    """An import hook that finds torch's loader module as usual, and patches it once it has run."""

    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != _TORCH_LOADER or self.searching:
            return None
        import copy
        import importlib.util

        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            run_module = spec.loader.exec_module

            def exec_module(module: object) -> None:
                run_module(module)  # type: ignore[arg-type]
                _patch(module)

            spec.loader = copy.copy(spec.loader)  # it may serve other modules too
            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _connect_to_the_launcher() -> None:
    if "STEADYLOADER_LAUNCHER" in os.environ:
        with contextlib.suppress(Exception):  # that is said if torch is imported
            from steadyloader.forensics.launcher_link import connect

            connect()


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if _TORCH_LOADER in sys.modules:  # a .pth file got there first
        _patch(sys.modules[_TORCH_LOADER])
    else:
        sys.meta_path.insert(0, _AfterImport())  # type: ignore[arg-type]
    _connect_to_the_launcher()
    _run_the_hidden_sitecustomize()
