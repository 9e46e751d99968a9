"""References for the families that transformers lacks."""

import json
import sys
import warnings
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from yet_another_retnet.retnet import RetNet

from tests import glam_equations


class Saved:
    def fed(self, ids, chunks):
        """The logits of a sequence that comes in these chunks."""
        return self.logits(ids)

    def save_pretrained(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.settings))
        tensors = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")


class PackagedRetNet(Saved, RetNet):
    """The package's parallel form, which keeps no state."""

    def __init__(self, config):
        super().__init__(**config)
        self.settings = config | {"model_type": "retnet"}

    def logits(self, ids):
        return self.forward_parallel(ids[None])[0]


class ConvolvingS4Layer(nn.Module):
    """The paper's convolution, in float64, from dense matrices over all modes and conjugates."""

    def __init__(self, config):
        super().__init__()
        width, modes = config["hidden_size"], config["state_size"] // 2
        shapes = {"log_dt": (width,), "log_A_real": (width, modes), "A_imag": (width, modes)}
        shapes |= {"B": (width, modes, 2), "C": (width, modes, 2)}
        if rank := config.get("rank"):
            shapes["P"] = (rank, width, modes, 2)
        self.kernel = nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})
        self.norm, self.D = nn.LayerNorm(width), nn.Parameter(torch.empty(width))
        self.output_linear = nn.Linear(width, 2 * width)
        self.holds = config.get("discretization") == "zoh"

    def impulse_response(self, length):
        def whole(half):
            return torch.cat([half, half.conj()], dim=-1)

        kernel = {name: tensor.double() for name, tensor in self.kernel.items()}
        a = whole(torch.complex(-kernel["log_A_real"].exp(), kernel["A_imag"])).diag_embed()
        b, c = (whole(torch.view_as_complex(kernel[name]))[..., None] for name in "BC")
        if "P" in kernel:
            p = whole(torch.view_as_complex(kernel["P"])).permute(1, 2, 0)
            a = a - p @ p.mH
        step, one = kernel["log_dt"].exp()[:, None, None], torch.eye(a.shape[1])
        if self.holds:
            advance = torch.linalg.matrix_exp(step * a)
            state = torch.linalg.solve(a, (advance - one) @ b)
        else:
            backward = torch.linalg.inv(one - step / 2 * a)
            advance, state = backward @ (one + step / 2 * a), backward @ (step * b)
        taps = []
        for _ in range(length):
            taps.append((c * state).sum((1, 2)).real)
            state = advance @ state
        return torch.stack(taps)

    def forward(self, x):
        u, length = self.norm(x), len(x)
        spectra = [torch.fft.rfft(t, 2 * length, dim=0) for t in (u, self.impulse_response(length))]
        y = torch.fft.irfft(spectra[0] * spectra[1], 2 * length, dim=0)[:length] + self.D * u
        return x + functional.glu(self.output_linear(functional.gelu(y)))


class ConvolvingS4(Saved, nn.Module):
    def __init__(self, config):
        super().__init__()
        self.settings = config | {"model_type": "s4"}
        vocab, width = config["vocab_size"], config["hidden_size"]
        self.embedding, self.norm = nn.Embedding(vocab, width), nn.LayerNorm(width)
        layers = (ConvolvingS4Layer(config) for _ in range(config["num_hidden_layers"]))
        self.layers = nn.Sequential(*layers)
        tied = config.get("tie_word_embeddings")
        self.lm_head = None if tied else nn.Linear(width, vocab, bias=False)

    def logits(self, ids):
        self.double()
        x = self.norm(self.layers(self.embedding(ids)))
        return (x @ (self.lm_head or self.embedding).weight.T).float()


@contextmanager
def without(*packages):
    """They are imported for options or downloads that no test uses."""
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock() for name in absent})
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name in absent:
            del sys.modules[name]


class Packaged(Saved, nn.Module):
    """A package's model, under its own names."""

    def __init__(self, config):
        super().__init__()
        self.settings, self.inner = config | {"model_type": self.model_type}, self.build(config)
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    def logits(self, ids):
        return self.inner(ids[None])[0]


class PackagedPalm(Packaged):
    model_type = "palm"

    def build(self, config):
        return import_module("palm_pytorch").PaLM(**config)


class PackagedPerformer(Packaged):
    model_type = "performer"

    def build(self, config):
        with without("local_attention", "axial_positional_embedding"):
            return import_module("performer_pytorch").PerformerLM(**config, auto_check_redraw=False)

    def fed(self, ids, chunks):
        ends = np.cumsum(chunks)
        return torch.cat([self.logits(ids[:end])[-n:] for end, n in zip(ends, chunks, strict=True)])


class PackagedLinformer(Packaged):
    model_type = "linformer"

    def build(self, config):
        return import_module("linformer").LinformerLM(**config)

    def encode(self, ids):
        states = []
        with self.inner.to_logits.register_forward_pre_hook(lambda _, x: states.append(x[0][0])):
            return self.logits(ids), states[0]


class PackagedTransformerXl(Packaged):
    model_type = "transfo-xl"

    def build(self, config):
        downloads = ("boto3", "botocore", "botocore.config", "botocore.exceptions", "requests")
        with without(*downloads, "six", "sacremoses", "sentencepiece"):
            package = import_module("pytorch_transformers")
        settings = package.TransfoXLConfig(
            config["n_token"], **{k: config[k] for k in config if k != "n_token"}
        )
        return package.TransfoXLLMHeadModel(settings)

    def logits(self, ids):
        """In segments, each with the memory of those before it."""
        memory, logits = None, []
        for segment in ids.split(33):
            outputs, memory = self.inner(segment[None], mems=memory)
            logits.append(outputs[0])
        return torch.cat(logits)


class NumpyGlam(Saved, nn.Module):
    """Holds the tensors for `glam_equations`."""

    def __init__(self, config):
        super().__init__()
        self.settings = config | {"model_type": "glam"}
        self.tensors = {k: torch.empty(shape) for k, shape in glam_equations.shapes(config).items()}
        self.state_dict, self.load_state_dict = lambda: self.tensors, self.tensors.update
        self.parameters = self.tensors.values

    def fed(self, ids, chunks):
        weights = {name: tensor.double().numpy() for name, tensor in self.tensors.items()}
        return torch.tensor(
            glam_equations.logits(self.settings, weights, ids.numpy(), chunks)
        ).float()


OTHER_REFERENCES = {"retnet": PackagedRetNet, "s4": ConvolvingS4, "glam": NumpyGlam} | {
    kind.model_type: kind for kind in Packaged.__subclasses__()
}
