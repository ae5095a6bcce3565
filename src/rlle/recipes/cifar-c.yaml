title: Calibration under corruption on CIFAR-10-C and CIFAR-100-C
source: Section 6.3 and Figure 4 of the paper.
protocol: compare
seeds: 5
data:
  cifar10-train: {source: builtin:cifar10:train, local: small/cifar10-train.parquet}
  cifar10-test: {source: builtin:cifar10:test, local: small/cifar10-test.parquet}
  cifar100-train: {source: builtin:cifar100:train}
  cifar100-test: {source: builtin:cifar100:test}
  textures: {source: builtin:dtd, local: textures}
tasks:
  CIFAR-10: {train: cifar10-train, test: cifar10-test, corrupted: builtin:cifar10-c}
  CIFAR-100: {train: cifar100-train, test: cifar100-test, corrupted: builtin:cifar100-c}
finetune: {holdout: 0.1, head_batch_size: 32, head_lr: 0.0001, repulsion_images: 10000}
networks:
  scratch: {backbone: resnet18, mode: scratch, image_size: 32, epochs: 300, lr_drops: [150, 250], augment: shift-flip}
methods:
  map: {method: map}
  lle: {method: lle}
  rlle: {method: rlle}
  fs-rlle + textures: {method: fs-rlle, repulsion: [textures]}
  DE-5: {method: map, members: 5}
baselines: [laplace]
notes:
  - The paper prints no figures for this experiment, and does not say which of its two ResNets it used.
claims:
  - {text: "under corruption, lle has a lower NLL than map", metric: corrupted_nll, order: [map, lle]}
  - {text: "under corruption, fs-rlle has a lower NLL than lle", metric: corrupted_nll, order: [lle, fs-rlle + textures]}
  - {text: "under corruption, fs-rlle has a lower ECE than map", metric: corrupted_ece, order: [map, fs-rlle + textures]}
presets:
  reduced:
    seeds: 2
    data:
      cifar10-train: {limit: 5000}
      cifar10-test: {limit: 1000}
      textures: {limit: 450}
    tasks:
      CIFAR-10: {corrupted: generated, corruption_images: 150}
      CIFAR-100: null
    finetune: {head_lr: 0.001}
    networks:
      scratch: {backbone: resnet10-slim, epochs: 10, lr_drops: null}
    notes:
      - "**Stand-in:** rlle's own corruptions of 150 test images take the place of CIFAR-10-C. So few inflate ECE."
      - CIFAR-100 is left out.
