"""`autotune` and `heuristics`, which fill in some of a kernel's arguments."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cpukernels.simt.frontend.errors import CompileError
from cpukernels.simt.tile.checks import StaticAssertionError
from cpukernels.simt.tile.dtypes import unwrap
from cpukernels.simt.tile.kernel import KernelInterface, Tuning


@dataclasses.dataclass
class Config:
    """One choice of constexprs for `autotune`."""

    kwargs: dict[str, Any]
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    pre_hook: Callable[[dict[str, Any]], Any] | None = None
    ir_override: str | None = None

    def all_kwargs(self) -> dict[str, Any]:
        options = {
            name: vars(self)[name] for name in ("num_warps", "num_ctas", "num_stages", "maxnreg")
        }
        return self.kwargs | {name: each for name, each in options.items() if each is not None}

    def __hash__(self) -> int:
        return hash(tuple(self.all_kwargs().items()))


class Heuristics(KernelInterface[Any]):
    def __init__(self, fn: Any, arg_names: list[str], values: Mapping[str, Any]) -> None:
        self.fn, self.arg_names, self.values = fn, arg_names, values

    def run(self, *args: Any, **kwargs: Any) -> Any:
        for name, derive in self.values.items():
            kwargs[name] = derive(dict(zip(self.arg_names, args, strict=False)) | kwargs)
        return self.fn.run(*args, **kwargs)


class Autotuner(KernelInterface[Any]):
    """Checks every configuration, as a GPU would run each, and then launches the first.

    The simulator has no times to compare. The trials leave memory as it was.
    """

    def __init__(
        self,
        fn: Any,
        arg_names: list[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., Any] | None = None,
        post_hook: Callable[..., Any] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: Any = None,
        rep: Any = None,
        use_cuda_graph: bool = False,
        do_bench: Any = None,
        cache_results: bool = False,
    ) -> None:
        self.fn, self.arg_names, self.keys = fn, arg_names, key
        self.configs = list(configs) or [Config({})]
        self.reset_to_zero, self.restore_value = reset_to_zero or [], restore_value or []
        self.pre_hook, self.post_hook = pre_hook or self._reset, post_hook
        self.pruning = prune_configs_by or {}
        self.cache: dict[Any, Config] = {}
        self.nargs: dict[str, Any] = {}

    def _reset(self, named: dict[str, Any], reset_only: bool = False) -> None:
        for array in (named[name] for name in self.reset_to_zero if named[name] is not None):
            getattr(array, "detach", lambda x=array: x)()[...] = 0

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        configs = self.configs
        if early := self.pruning.get("early_config_prune"):
            configs = list(early(configs, self.nargs, **kwargs))
            if not configs:
                raise ValueError("autotune: early_config_prune has left no configuration")
        if model := self.pruning.get("perf_model"):
            most = self.pruning.get("top_k", 1.0)
            most = max(int(most * len(configs)), 1) if isinstance(most, float) else most
            configs = sorted(configs, key=lambda x: model(**self.nargs, **kwargs, **x.all_kwargs()))
            configs = configs[:most]
        return configs

    def _named(self, config: Config, kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.nargs | kwargs | config.all_kwargs()

    def _launch(self, config: Config, args: Any, kwargs: dict[str, Any], **more: Any) -> Any:
        if twice := kwargs.keys() & config.kwargs.keys():
            raise ValueError(f"autotune: {min(twice)} is given by the call and by a configuration")
        if config.pre_hook:
            config.pre_hook(self._named(config, kwargs))
        return self.fn.run(*args, **kwargs | config.all_kwargs() | more)

    def _try_all(self, args: Any, kwargs: dict[str, Any], tuning: Tuning) -> Config:
        """Run each configuration that can differ here, and return the first that compiles."""
        distinct: dict[str, Config] = {}
        for config in (configs := self.prune_configs(kwargs)):
            seen = {k: x for k, x in config.all_kwargs().items() if k in self.arg_names}
            distinct.setdefault(", ".join(f"{k}={unwrap(x)!r}" for k, x in seen.items()), config)
        if len(configs) == 1:
            return configs[0]
        working, refusal = [], None
        for label, config in distinct.items():
            failure = None
            self.pre_hook(named := self._named(config, kwargs))
            try:
                self._launch(config, args, kwargs, _tuning=tuning._replace(trial=label or "{}"))
                working.append(config)
            except CompileError as error:
                refusal = failure = error
                if not isinstance(error.__cause__, StaticAssertionError):
                    raise
            finally:
                if self.post_hook:
                    self.post_hook(named, exception=failure)
        if refusal and not working:
            raise refusal
        self.pre_hook(self._named(working[0], kwargs), reset_only=True)
        return working[0]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.nargs, tuning = dict(zip(self.arg_names, args, strict=False)), Tuning([])
        named = self.nargs | kwargs
        dtypes = (str(each.dtype) for each in named.values() if hasattr(each, "dtype"))
        key = (*(named[name] for name in self.keys if name in named), *dtypes)
        try:
            config = self.cache.get(key) if self.configs[1:] else self.configs[0]
            self.best_config = config = config or self._try_all(args, kwargs, tuning)
            if all(each.severity != "error" for each in tuning.findings):
                self.cache[key] = config
            return self._launch(config, args, kwargs, _tuning=tuning)
        finally:
            self.nargs = {}

    def warmup(self, *args: Any, **kwargs: Any) -> Any:
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        return [
            self.fn.warmup(*args, **kwargs | x.all_kwargs()) for x in self.prune_configs(kwargs)
        ]


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Any = None,
    *more: Any,
    **options: Any,
) -> Callable[[Any], Any]:
    """Choose among configurations, with the options of `triton.autotune`."""
    options["prune_configs_by"] = prune_configs_by
    return lambda fn: Autotuner(fn, fn.arg_names, configs, key, *more, **options)


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[[Any], Any]:
    """Compute some arguments from the others, each by a function of a dictionary of them."""
    return lambda fn: Heuristics(fn, fn.arg_names, values)
