"""Loads a user's Python file that defines any of the four kernel functions, or a score_mod."""

import inspect
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from batchline_kernels.gpu.interpreter import launched_kernels, use_interpreter
from batchline_kernels.options import Result, is_triton_function

# Each function's positional arguments. Every other argument is an option.
ARGUMENTS = {
    "ragged_prefill": ("q", "k", "v", "cu_seqlens_q"),
    "chunked_prefill": ("q", "k_cache", "v_cache", "block_table", "kv_lens", "cu_seqlens_q"),
    "paged_decode": ("q", "k_cache", "v_cache", "block_table", "kv_lens"),
    "write_kv": ("k", "v", "k_cache", "v_cache", "slots"),
}
SCORE_ARGUMENTS = ("score", "head", "q_position", "k_position")
DEFAULTS = {"causal": True, "return_lse": False, "check": False, "batch_invariant": False}
# The engine offers this with every decode, so only a function that names it gets it.
HINT = "host_kv_lens"


class KernelFileError(ValueError):
    """The file cannot be loaded, or does not have the public signatures."""


class Declined(NotImplementedError):
    """A function does not take an option or a shape."""

    def __init__(self, function: str, reason: str) -> None:
        super().__init__(function, reason)
        self.function = function
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.function} declines the call: {self.reason}"


class KernelFile:
    """A user's kernel functions, as attributes with the public signatures.

    Each passes on only the options that are in use. With `interpret`, this process is switched to
    Triton's interpreter before the file runs.
    """

    def __init__(self, path: str | Path, interpret: bool) -> None:
        self.path = Path(path).expanduser()
        self._has_triton = find_spec("triton") is not None
        self.can_interpret = interpret and self._has_triton
        if self.can_interpret:
            use_interpreter()
        # Whether it has been seen to launch a Triton kernel. Its imports cannot tell, because the
        # kernel may be in another module.
        self.uses_triton = False
        defined = vars(_run_file(self.path))
        self.functions = {
            name: _Function(self.path, name, defined[name]) for name in ARGUMENTS if name in defined
        }
        self.score_mod = _score_function(self.path, "score_mod", defined)
        self.score_mod_is_triton = is_triton_function(self.score_mod)
        # What the reference takes: a Triton score_mod's PyTorch twin, or else score_mod itself.
        self.score_mod_reference = _score_function(self.path, "score_mod_reference", defined)
        if self.score_mod_reference is None:
            self.score_mod_reference = None if self.score_mod_is_triton else self.score_mod
        elif is_triton_function(self.score_mod_reference) or not self.score_mod_is_triton:
            raise KernelFileError(
                f"{self.path}: score_mod_reference must be a PyTorch function, "
                "beside a score_mod that is a triton.jit function"
            )
        if not self.functions and self.score_mod is None:
            raise KernelFileError(f"{self.path} defines none of {', '.join(ARGUMENTS)}, score_mod")
        self.approximate: bool = defined.get("APPROXIMATE", False)
        if not isinstance(self.approximate, bool):
            raise KernelFileError(
                f"{self.path}: APPROXIMATE must be True or False, got {self.approximate!r}"
            )
        for name in self.functions:
            setattr(self, name, partial(self._call, name))

    @property
    def interpreted(self) -> bool:
        return self.can_interpret and self.uses_triton

    @contextmanager
    def watching_for_triton(self) -> Iterator[None]:
        """Set `uses_triton` if the block launches a Triton kernel."""
        with launched_kernels() if self._has_triton else nullcontext(()) as launched:
            try:
                yield
            finally:
                self.uses_triton |= bool(launched)

    def over(self, default: ModuleType) -> ModuleType:
        """Return a backend with the file's functions, and those of `default` for the rest."""
        backend = ModuleType(str(self.path))
        for name in ARGUMENTS:
            setattr(backend, name, getattr(self if name in self.functions else default, name))
        return backend

    def _call(self, name: str, *arguments: object, **keywords: object) -> Result:
        keywords.update(zip((*ARGUMENTS[name], "cu_seqlens_k"), arguments, strict=False))
        if keywords.get("cu_seqlens_k") is keywords.get("cu_seqlens_q"):  # which is its default
            keywords.pop("cu_seqlens_k", None)
        # On a CPU any call may be the first to reach the interpreter, which must never be timed.
        is_watched = self.can_interpret and not self.uses_triton
        with self.watching_for_triton() if is_watched else nullcontext():
            return self.functions[name](keywords)


class _Function:
    """One function of the file, and the keywords that its signature accepts."""

    def __init__(self, path: Path, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        try:
            signature = inspect.signature(function)
            signature.bind(*ARGUMENTS[name])
        except (TypeError, ValueError) as error:
            raise KernelFileError(
                f"{path}: {name} must be a function of ({', '.join(ARGUMENTS[name])}), "
                f"with a default for each option: {error}"
            ) from None
        self._keywords = signature.parameters.keys()
        self._takes_any = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()
        )

    def __call__(self, keywords: Mapping[str, object]) -> Result:
        """Call the function with the tensors by position, and the options in use by keyword."""
        positional = ARGUMENTS[self._name]
        options = {
            name: value
            for name, value in keywords.items()
            if name not in positional and value is not None and value is not DEFAULTS.get(name)
        }
        if HINT not in self._keywords:
            options.pop(HINT, None)
        if not self._takes_any and (lacking := sorted(options.keys() - self._keywords)):
            raise Declined(self._name, f"its signature lacks {', '.join(lacking)}")
        try:
            result: Result = self._function(*(keywords[name] for name in positional), **options)
        except NotImplementedError as error:
            raise Declined(self._name, str(error) or "it raises NotImplementedError") from error
        return result


def _score_function(path: Path, name: str, defined: Mapping[str, Any]) -> Any:
    """Return the file's function of that name, or None if it has none."""
    function = defined.get(name)
    if function is None:
        return None
    try:
        inspect.signature(function.fn if is_triton_function(function) else function).bind(
            *SCORE_ARGUMENTS
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise KernelFileError(
            f"{path}: {name} must be a function of ({', '.join(SCORE_ARGUMENTS)}): {error}"
        ) from None
    return function


def _run_file(path: Path) -> ModuleType:
    """Run the file from its source, since cached bytecode can miss an edit made within a second."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise KernelFileError(f"{path} cannot be read: {error.strerror}") from None
    module = ModuleType(f"kernel_file_{uuid.uuid4().hex}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses and Numba look it up there
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise KernelFileError(f"{path} raised on import: {error!r}") from error
    return module
