# One GPU: a ViT-B/16 finetuned with its heads, repelled on the Describable Textures.
backbone: vit_base_patch16_224.augreg2_in21k_ft_in1k
mode: joint
epochs: 5
repulsion: [builtin:dtd, builtin:patches]
