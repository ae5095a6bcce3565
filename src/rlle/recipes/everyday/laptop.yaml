# A CPU and a few minutes: heads on a frozen ResNet-18, with nothing to download but its weights.
backbone: resnet18.a1_in1k
mode: heads
repulsion: [builtin:generated, builtin:patches]
