"""ResNet-50 with its published weights, wired here so that the tests need no exporter."""

import numpy as np
from safetensors.numpy import load_file

from tests.support.graphs import model_of, op
from tests.support.hub import downloaded


def resnet_50():
    weights = load_file(downloaded("resnet-50-weights"))
    nodes = []

    def add(kind, inputs, output, **attributes):
        nodes.append(op(kind, inputs, output, **attributes))
        return output

    def layer(x, name, stride=1, activate=True):
        side = weights[f"{name}.convolution.weight"].shape[-1]
        x = add("Conv", f"{x} {name}.convolution.weight", f"{name}.conv", strides=[stride] * 2, pads=[side // 2] * 4)
        statistics = [f"{name}.normalization.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        x = add("BatchNormalization", " ".join([x, *statistics]), f"{name}.norm")
        return add("Relu", x, f"{name}.relu") if activate else x

    x = layer("image", "resnet.embedder.embedder", stride=2)
    x = add("MaxPool", x, "pooled", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate([3, 4, 6, 3]):
        for block in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            shortcut = x if block else layer(x, f"{name}.shortcut", stride, activate=False)
            x = layer(layer(x, f"{name}.layer.0"), f"{name}.layer.1", stride)
            x = add("Add", f"{layer(x, f'{name}.layer.2', activate=False)} {shortcut}", f"{name}.sum")
            x = add("Relu", x, name)
    x = add("Flatten", add("GlobalAveragePool", x, "averaged"), "features")
    add("Gemm", f"{x} classifier.1.weight classifier.1.bias", "y", transB=1)
    used = {name: weights[name] for node in nodes for name in node.input if name in weights}
    image = np.zeros((1, 3, 1, 1), np.float32)
    return model_of(nodes, {"image": image}, used, opset=17, dims={"image": ["batch", 3, "height", "width"]})
