"""Wrap other programs' functions with hooks, unseen by torch.compile, and take the wrappers off."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import weakref
from typing import Any, Callable, Generator, Sequence

# A hook takes the call's arguments and yields once, for the call's result. If the call raises, the
# hook is closed. A value that the hook returns replaces the result.
Hook = Generator[Any, Any, Any]
_INHERITED, _ENDED = object(), object()


def no_hook() -> Hook:
    """For a plain function that returns another's hook, where it has none to return."""
    yield from ()


def _start(hook: Callable[..., Hook], args: Any, kwargs: Any, on_fault: Any) -> Any:
    try:
        running = hook(*args, **kwargs)
        return running if next(running, _ENDED) is None else None
    except Exception:
        return on_fault()


def _resume(running: Hook, result: Any, on_fault: Any) -> Any:
    try:
        running.send(result)
    except StopIteration as end:
        return result if end.value is None else end.value
    except Exception:
        on_fault()
    return result


def _abandon(running: Hook) -> None:
    running.close()


def _is_tracing() -> bool:
    return False


def _compiler_callback() -> Any:
    """Return None unless torch.compile is looking at the calls that this thread makes."""
    return None


# The same three, once torch.compile exists to hide them from. That makes them much slower.
_hidden_start, _hidden_resume, _hidden_abandon = _start, _resume, _abandon


def _inherited_call(kind: type) -> Any:
    """Look the method up at each call: torch.fx replaces Module's while it traces."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(kind, self).__call__(*args, **kwargs)  # type: ignore[arg-type]

    return functools.wraps(kind.__call__)(call)


class Patches:
    def __init__(self, on_fault: Callable[[], None]) -> None:
        """`on_fault` is called while the exception of a hook that failed is being handled."""
        self.on_fault, self.is_on = on_fault, True
        self._undo: list[Callable[[], None]] = []
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()

    def wrapped(
        self,
        original: Any,
        hook: Callable[..., Hook],
        traceable: bool = False,
        unless: Sequence[Any] = (),
    ) -> Any:
        """Return `original` with a hook around it, which is left out while `unless` has items.

        A hook breaks torch.compile's graph, unless `traceable` leaves it out of compiled code.
        """

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_tracing = _is_tracing()
            if (traceable and is_tracing) or unless or not self.is_on:
                return original(*args, **kwargs)
            hides = is_tracing or _compiler_callback() is not None
            running = (_hidden_start if hides else _start)(hook, args, kwargs, self.on_fault)
            if running is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                _hidden_abandon(running)
                raise
            return (_hidden_resume if hides else _resume)(running, result, self.on_fault)

        self._wrappers.add(wrapper)
        return wrapper

    def wrap(self, owner: Any, name: str, hook: Callable[..., Hook], **how: Any) -> None:
        """Put a hook around `owner.name`, once, if this release of the package has it."""
        original = getattr(owner, name, None)
        if original is None or self._is_wrapper(original):
            return
        own = vars(owner).get(name, _INHERITED)
        if isinstance(own, (staticmethod, classmethod)):
            wrapper: Any = type(own)(self.wrapped(own.__func__, hook, **how))
        elif own is _INHERITED and name == "__call__":
            wrapper = self.wrapped(_inherited_call(owner), hook, **how)
        else:
            wrapper = self.wrapped(original, hook, **how)
        setattr(owner, name, wrapper)

        def undo() -> None:
            # Under someone else's wrapper ours must stay, and passes calls through.
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)

        self._undo.append(undo)

    def _is_wrapper(self, function: Any) -> bool:
        with contextlib.suppress(TypeError):
            return function in self._wrappers
        return False

    def after_import(self, name: str, action: Callable[[Any], None]) -> None:
        """Call `action` on a module once the script has imported it. We never import it first."""

        def act(module: Any) -> None:
            try:
                if self.is_on:
                    action(module)
            except Exception:
                self.on_fault()

        if name in sys.modules:
            act(sys.modules[name])
            return
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        _FINDER.awaited.setdefault(name, []).append(act)
        self._undo.append(lambda: _FINDER.forget(name, act))

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.is_on = False
        while self._undo:
            self._undo.pop()()

    def hide_from_compiler(self, dynamo: Any) -> None:
        """Keep torch.compile from compiling our bookkeeping, though not what we wrap."""
        global _hidden_start, _hidden_resume, _hidden_abandon, _is_tracing, _compiler_callback
        if _hidden_start is not _start:
            return
        _hidden_start, _hidden_resume, _hidden_abandon = map(
            dynamo.disable, (_start, _resume, _abandon)
        )
        torch = sys.modules["torch"]
        compiler = getattr(torch, "compiler", None)
        _is_tracing = getattr(compiler, "is_compiling", None) or dynamo.is_compiling
        # Older releases do not say, so there they are always hidden.
        frames = torch._C._dynamo.eval_frame
        _compiler_callback = getattr(frames, "get_eval_frame_callback", object)
        for function in (self.wrapped(_is_tracing, _start), _inherited_call(Patches)):
            dynamo.eval_frame.skip_code(function.__code__)


class _ImportFinder:
    def __init__(self) -> None:
        self.awaited: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()

    def forget(self, name: str, action: Callable[[Any], None]) -> None:
        if action in self.awaited.get(name, ()):
            self.awaited[name].remove(action)
        if not any(self.awaited.values()) and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.awaited or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                execute(module)
                for action in self.awaited.pop(name, []) if module.__name__ == name else []:
                    action(module)

            spec.loader.exec_module = execute_then_act
        return spec


_FINDER: Any = _ImportFinder()
