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
baselines: [map + temperature, laplace]
weight_rule: {nll_cost: 0.02}
notes:
  - The paper prints no figures for this experiment, and does not say which of its two ResNets it used.
claims:
  - {text: "under corruption, lle has a lower NLL than map", metric: corrupted_nll, order: [map, lle]}
  - {text: "under corruption, fs-rlle has a lower NLL than lle", metric: corrupted_nll, order: [lle, fs-rlle + textures], tables: ["CIFAR-10, scratch"]}
  - {text: "under corruption, fs-rlle has a lower ECE than map", metric: corrupted_ece, order: [map, fs-rlle + textures]}
  - {text: "under corruption, fs-rlle has a lower NLL than map", metric: corrupted_nll, order: [map, fs-rlle + textures]}
  - {text: "under corruption, fs-rlle has a lower NLL than laplace", metric: corrupted_nll, order: [laplace, fs-rlle + textures], tables: ["CIFAR-10, scratch"]}
presets:
  cpu:
    seeds: 3
    data:
      # The published networks trained on all the training images. So 2,000 images of each published test set are held
      # out to calibrate and to choose weights, and `skip` keeps them out of every measurement.
      cifar10-train: {local: cifar10/train}
      cifar10-val: {source: builtin:cifar10:test, local: cifar10/test, limit: 2000}
      cifar10-test: {local: cifar10/test, skip: 2000}
      cifar100-train: {local: cifar100/train}
      cifar100-val: {source: builtin:cifar100:test, local: cifar100/test, limit: 2000}
      cifar100-test: {local: cifar100/test, skip: 2000}
    tasks:
      CIFAR-10:
        val: cifar10-val
        corrupted: generated
        corruption_images: 1000
        trained:
          backbone: resnet20
          url: https://github.com/chenyaofo/pytorch-cifar-models/releases/download/resnet/cifar10_resnet20-4118986f.pt
          sha256: 4118986f0df73003d572b0e397f0ac7b3f60af1f31aff3d2da164536e36f6ec8
          local: networks/cifar10_resnet20-4118986f.pt
          mean: [0.4914, 0.4822, 0.4465]
          std: [0.2023, 0.1994, 0.201]
      CIFAR-100:
        val: cifar100-val
        corrupted: generated
        corruption_images: 1000
        trained:
          backbone: resnet56
          url: https://github.com/chenyaofo/pytorch-cifar-models/releases/download/resnet/cifar100_resnet56-f2eff4c8.pt
          sha256: f2eff4c8461ca1e0d39af83a65f7243bf7d29ec421efee3064bcee93a3caaa73
          local: networks/cifar100_resnet56-f2eff4c8.pt
          mean: [0.507, 0.4865, 0.4409]
          std: [0.2673, 0.2564, 0.2761]
    finetune: {holdout: null}
    methods:
      DE-5: null
    notes:
      - "**Stand-in:** rlle's own corruptions of 1,000 test images take the place of CIFAR-10-C and CIFAR-100-C."
      - The paper prints no figures for this experiment, and has no row for a temperature. The deep ensemble is left out.
  reduced:
    seeds: 2
    weight_rule: null
    data:
      cifar10-train: {limit: 5000}
      cifar10-test: {limit: 1000}
      textures: {limit: 450}
    tasks:
      CIFAR-10: {corrupted: generated, corruption_images: 150}
      CIFAR-100: null
    finetune: {head_steps: 3000, head_lr: 0.001}
    networks:
      scratch: {backbone: resnet10-slim, epochs: 10, lr_drops: null}
    notes:
      - "**Stand-in:** rlle's own corruptions of 150 test images take the place of CIFAR-10-C. So few inflate ECE."
      - CIFAR-100 is left out.
