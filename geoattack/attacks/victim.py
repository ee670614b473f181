"""The model under attack: borrowed in eval mode, run on our eigensolver, and handed back as it was."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from geoattack.attacks.inputs import as_samples, as_tensor
from geoattack.attacks.lending import frozen, is_capturable
from geoattack.attacks.per_sample import peak
from geoattack.geometry import spd
from geoattack.kernels.constants import WithFixedWeights
from geoattack.kernels.precision import widened, working_dtype

Model = Callable[[Tensor], Any]


@contextmanager
def borrow(model: Any, x: Any, seed: int, redirect: bool = True) -> Iterator["Victim"]:
    """Attack inside this block: gradients are on, autocast is left to the model, and the random state is private.

    With `redirect`, the model's torch.linalg.eigh goes to our solver. A model that is already borrowed is shared.
    """
    if isinstance(model, Victim):
        yield model.on(as_samples(x), seed)
        return
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield Victim(model, as_samples(x), seed, redirect, stack)


class Victim:
    """Calls the model on points like `x`, the samples on the device where the attack keeps its state.

    A model may spare itself the probe for coupled samples with a boolean attribute `samples_interact`.
    """

    def __init__(self, model: Any, x: Tensor, seed: int, redirect: bool, stack: ExitStack) -> None:
        self._stack, self._adopted, self._redirects = stack, set[nn.Module](), dict[int, bool]()
        self.model, self._wrapper = _unwrap(model)
        self.passes = Counter[str]()  # "forward" and "backward", in samples
        self._redirect = redirect
        self._tied_to_batch = False
        self.readout: Callable[[Tensor], Tensor] | None = None  # from the output to what objectives score
        self.draws = 1  # outputs to average, for a random model

        owner = getattr(self.model, "__self__", self.model)
        self._weight: Tensor | None = None  # the first that is met; a function shows its modules only when it runs
        if isinstance(owner, nn.Module):
            self._adopt(owner)
        # Whether a CUDA graph may stand in for calls of the model. Then nothing changes its weights either.
        self.capturable = is_capturable(self.model)
        self._fixed = WithFixedWeights(self.model) if self.capturable else self.model
        self._home, self._device = x.device, x.device if self._weight is None else self._weight.device
        self._input_dtype = self.output_dtype = x.dtype
        # Apple's GPUs have no float64, in which points are measured.
        self.x = x.to("cpu" if self._device.type == "mps" else self._device)

        kind = self._device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if self.autocast is not None:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(parametrize.cached())  # the weights do not change, so neither do their parametrisations
        # A compiled graph may be walked back only once, and some attacks do so twice. The compiler is slow to import.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.random.fork_rng([self._device] if kind == "cuda" else []))
        torch.default_generator.manual_seed(int(seed) + 1)  # a random model's draws, unrelated to the attack's own
        if kind == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(int(seed) + 1)
        self.generator = torch.Generator(self.x.device).manual_seed(int(seed))

    def on(self, x: Tensor, seed: int) -> "Victim":
        """The same borrowed model, and the same count of passes, for other samples."""
        other = copy(self)
        other.coupled, other.x, other._home = self.coupled, x.to(self.x.device), x.device
        other.generator = torch.Generator(self.x.device).manual_seed(int(seed))
        return other

    @property
    def rounding(self) -> float:
        """The epsilon of the model's coarsest sums and decompositions, which are never in half precision."""
        dtypes = (self.x.dtype, self._input_dtype, self._weight_dtype)
        return max(torch.finfo(working_dtype(dtype)).eps for dtype in dtypes)

    @property
    def _weight_dtype(self) -> torch.dtype:
        return self._input_dtype if self._weight is None else self._weight.dtype

    def __call__(self, point: Tensor) -> Tensor:
        output = self.run(self.model, point)
        if self.draws > 1:
            output = torch.stack([output, *(self.run(self.model, point) for _ in range(self.draws - 1))]).mean(0)
        if getattr(self._wrapper, "cropped", False) and output.ndim == 3:  # braindecode's (batch, classes, time)
            output = output.mean(2)
        return output if self.readout is None else self.readout(output)

    def run(self, function: Model, point: Tensor) -> Tensor:
        """The output of the model, or of a callable that belongs with it, in float32 or better."""
        count = point.shape[0]
        self.passes["forward"] += count
        if id(function) in self._redirects:
            output = self._call(function, point, _OurEigh() if self._redirects[id(function)] else None)
        else:
            output = self._first_call(function, point)
        if type(output) is not Tensor:
            output = output[0] if isinstance(output, tuple) and output else getattr(output, "logits", output)
            output = getattr(output, "tensor", output)  # HypLL's ManifoldTensor
            output = as_tensor(output) if isinstance(output, np.ndarray) else output
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"the model must return a floating-point tensor that gradients flow through, not {found}")
        if count == output.ndim == 1 < len(output):  # the model's squeeze() took the batch axis too
            output = output[None]
        self.output_dtype = output.dtype
        if output.shape[:1] != (count,):
            raise ValueError(f"the model returned shape {tuple(output.shape)} for a batch of {count}")
        output = widened(output)
        return output if output.device == self.x.device else output.to(self.x.device)

    def gradient(self, output: Tensor, point: Tensor, weights: Tensor | None = None, retain: bool = False) -> Tensor:
        self.passes["backward"] += point.shape[0]
        if output.requires_grad:
            # torch.autograd.grad, less its check of the weights' shape, which imports SymPy and outlasts a small model.
            seed = torch.ones_like(output) if weights is None else weights
            (gradient,) = _engine_run_backward((output,), (seed,), retain, False, (point,), True, accumulate_grad=False)
            if gradient is not None:
                return gradient
        raise DetachedError()

    def hand_back(self, result: Tensor) -> Tensor:
        return result.to(self._home)

    @cached_property
    @torch.no_grad()
    def random(self) -> bool:
        """Whether the same input gives different outputs."""
        x = self.x if self.coupled or self._tied_to_batch else self.x[:8]
        return _differs(self(x), self(x))

    @cached_property
    def coupled(self) -> bool:
        """Whether a sample's output depends on the rest of its batch, as under batch statistics in eval mode."""
        declared = getattr(getattr(self.model, "__self__", self.model), "samples_interact", None)
        if declared is not None or len(self.x) == 1:
            return bool(declared)
        candidates = self.x[:: max(1, len(self.x) // 16)]
        other = candidates[peak(candidates - self.x[:1]).argmax()]
        try:
            return self._neighbours_matter(self.x[:2], other)
        except (RuntimeError, ValueError, AssertionError):  # the model may be tied to its batch size
            self._tied_to_batch = True
            return self._neighbours_matter(self.x, other)

    @torch.no_grad()
    def _neighbours_matter(self, batch: Tensor, other: Tensor) -> bool:
        # Both batches have one shape, so that the first sample meets the same rounding in each.
        beside_itself, beside_other = (torch.cat([batch[:1], v.expand_as(batch[1:])]) for v in (batch[0], other))
        output = self(beside_other)[0]
        return _differs(output, self(beside_itself)[0]) and not _differs(output, self(beside_other)[0])

    def _first_call(self, function: Model, point: Tensor) -> Any:
        """Learn what a callable needs: the modules that it hides, our eigensolver, and the dtype of its weights."""
        thread = threading.get_ident()

        def adopt(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread:
                self._adopt(module)

        redirect = _OurEigh() if self._redirect else None
        with ExitStack() as stack:
            if isinstance(owner := getattr(function, "__self__", function), nn.Module):
                self._adopt(owner)
            else:
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(adopt))
            try:
                output = self._call(function, point, redirect)
            except RuntimeError as error:
                if self._input_dtype == self._weight_dtype:
                    raise _rejection(point, error) from error
                self._input_dtype = self._weight_dtype  # NumPy's float64 on a float32 model: the model is never cast
                return self._first_call(function, point)
        self._redirects[id(function)] = redirect is not None and redirect.used
        return output

    def _call(self, function: Model, point: Tensor, redirect: TorchFunctionMode | None) -> Any:
        point = point.to(self._device, self._input_dtype, copy=True)  # a model may normalise its input in place
        function = self._fixed if function is self.model else function
        try:
            if self.autocast is None and redirect is None:
                return function(point)
            autocast = nullcontext() if self.autocast is None else torch.autocast(self._device.type, self.autocast)
            with autocast, redirect or nullcontext():
                return function(point)
        except RuntimeError as error:
            if point.requires_grad and "numpy()" in str(error):
                raise DetachedError() from error
            raise

    def _adopt(self, root: nn.Module) -> None:
        if root not in self._adopted:
            modules = list(root.modules())
            self._adopted.update(modules)
            self._stack.enter_context(frozen(modules))
            if self._weight is None:
                self._weight = next((p for p in root.parameters() if p.is_floating_point()), None)


class DetachedError(ValueError):
    def __str__(self) -> str:
        return "the model's output is detached from its input (by no_grad, .detach() or NumPy), so it has no gradient"


def _rejection(point: Tensor, error: RuntimeError) -> Exception:
    """torch reports a wrong shape as a RuntimeError from deep inside a layer."""
    if any(word in str(error) for word in ("shape", "size of tensor", "Expected size", "channels")):
        return ValueError(f"the model does not take input of shape {tuple(point.shape)}: {error}")
    return error


def _unwrap(model: Any) -> tuple[Model, Any]:
    """The callable to attack, and the skorch or braindecode classifier that held it, if any."""
    if isinstance(getattr(model, "module_", None), nn.Module):
        return model.module_, model
    if not callable(model) and hasattr(model, "predict") and not hasattr(model, "module"):
        raise TypeError(f"a {type(model).__name__} has no gradient to follow: attack ga.models.convert(model) instead")
    if not callable(model):
        raise TypeError(f"model must be a callable, or a fitted skorch classifier, not {type(model).__name__}")
    return model, None


def _differs(a: Tensor, b: Tensor) -> bool:
    if torch.equal(a, b):
        return False
    typical = a.nan_to_num(0, 0, 0).abs().median().item()  # not the largest, which may be a masked class's −1e9
    return not torch.allclose(a, b, rtol=1e-6, atol=1e-6 * typical, equal_nan=True)


class _OurEigh(TorchFunctionMode):
    """Sends a foreign model's torch.linalg.eigh to our solver, for this thread and this call only."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        ours = _SOLVERS.get(func)
        if ours and args and "out" not in kwargs and _suits(args[0]):
            self.used = True
            return ours(*args, **kwargs)
        return func(*args, **kwargs)


def _suits(x: Tensor) -> bool:
    plain = type(x) is Tensor and not torch._C._are_functorch_transforms_active()
    return plain and x.dtype in (torch.float32, torch.float64) and x.numel() > 0


_SOLVERS: dict[Any, Callable[..., Any]] = {torch.linalg.eigh: spd.eigh, torch.linalg.eigvalsh: spd.eigvalsh}
