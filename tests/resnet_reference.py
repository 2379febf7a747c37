"""The ResNet written again in PyTorch, whose outputs `test_resnet.py` compares with ours.

`python -m tests.resnet_reference` needs the bench extra, and stores them in `FIXTURE`.
"""

from pathlib import Path

import jax
import numpy as np
from flax import nnx

from rp_jax.models.resnet import ResidualNetwork
from rp_jax.training.named_arrays import arrays_by_path, restore_tree

FIXTURE = Path(__file__).with_name("models") / "resnet-pytorch.npz"
SEED = np.uint32([0, 5])


def made_up(shape, phase):
    """Irregular numbers of unit variance that depend on no library's random generator."""
    return np.float32(2**0.5 * np.sin(phase + np.arange(np.prod(shape)) ** 2.0)).reshape(shape)


IMAGES = made_up((6, 10, 10, 3), 0)


def resnet():
    """Depth 20, with made-up weights."""
    model = nnx.eval_shape(lambda: ResidualNetwork((10, 10, 3), 4, depth=20, rngs=nnx.Rngs(0)))
    arrays = {}
    for phase, (name, like) in enumerate(arrays_by_path(nnx.state(model)).items()):
        noise, kind = made_up(like.shape, phase), name.rpartition("/")[2]
        if kind == "kernel":
            arrays[name] = noise / np.float32(np.prod(like.shape[-4:-1]) ** 0.5)
        else:
            arrays[name] = np.float32(0.2 * noise + (kind in ("scale", "var", "spread")))
    nnx.update(model, restore_tree(nnx.state(model), arrays))
    return model


def summary(gradient):
    """A few numbers for each array, to which all its entries contribute."""
    sums = [
        [np.sum(np.asarray(g, float) * made_up(g.shape, phase)) / g.size**0.5 for phase in (1, 2)]
        for g in jax.tree.leaves(gradient)
    ]
    return np.array(sums)


def blocks_of(tree):
    """Each block's own arrays, in order."""
    for group in tree["groups"].values():
        yield group["first"]
        yield from (jax.tree.map(lambda a, i=i: a[i], group["others"]) for i in range(2))


def torch_logits(torch, w, kept):
    """Written from the paper's recipe. `kept` is `None` at test time."""
    F = torch.nn.functional

    def unit(x, p, stride=1):
        x, n = F.conv2d(x, p["conv"]["kernel"].permute(3, 2, 0, 1), None, stride, 1), p["norm"]
        moments = (n["mean"].detach(), n["var"].detach()) if kept is None else (None, None)
        return F.batch_norm(x, *moments, n["scale"], n["bias"], kept is not None)

    x = (torch.tensor(IMAGES) - w["pixels"]["mean"]) / w["pixels"]["spread"]
    x = unit(x.permute(0, 3, 1, 2), w["stem"]).relu()
    for i, block in enumerate(blocks_of(w)):
        stride = 2 if i in (3, 6) else 1
        branch = unit(unit(x, block["first"], stride).relu(), block["second"])
        shortcut = F.pad(x[:, :, ::stride, ::stride], (0, 0, 0, 0, 0, branch.shape[1] - x.shape[1]))
        x = (shortcut + branch * (1 - 0.5 * (i + 1) / 9 if kept is None else kept[i])).relu()
    return x.mean((2, 3)) @ w["head"]["kernel"] + w["head"]["bias"]


def main():
    import torch

    model = resnet()
    kept = np.asarray(model.survivors(SEED)).ravel().tolist()
    arrays = nnx.to_pure_dict(nnx.state(model))
    w = jax.tree.map(lambda a: torch.tensor(np.array(a), requires_grad=True), arrays)
    logits = torch_logits(torch, w, None).detach().numpy()
    loss = torch_logits(torch, w, kept).sin().sum()
    loss.backward()
    grads = arrays_by_path(jax.tree.map(lambda a: a.grad if a.grad is None else a.grad.numpy(), w))
    gradient = [grads[name] for name in arrays_by_path(nnx.state(model, nnx.Param))]
    np.savez(FIXTURE, kept=kept, logits=logits, loss=loss.item(), gradient=summary(gradient))


if __name__ == "__main__":
    main()
