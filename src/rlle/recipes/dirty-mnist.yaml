title: Ambiguous against unknown digits on DirtyMNIST
source: Table 1 of the paper.
protocol: compare
seeds: 5
data:
  mnist-train: {source: builtin:mnist:train, local: small/mnist.npz:train}
  mnist-test: {source: builtin:mnist:test, local: small/mnist.npz:test}
  ambiguous-train: {source: builtin:ambiguous-mnist:train}
  ambiguous-test: {source: builtin:ambiguous-mnist:test}
  dirty-train: {join: [mnist-train, ambiguous-train]}
  dirty-test: {join: [mnist-test, ambiguous-test]}
  kmnist: {source: builtin:kmnist:train, local: small/kmnist.npz}
  fashion-mnist: {source: builtin:fashion-mnist:test, local: small/fashion_mnist.npz}
  emnist-letters: {source: builtin:emnist-letters:test, local: small/emnist_letters.npz}
  omniglot: {source: builtin:omniglot:test, local: small/omniglot.npz}
tasks:
  DirtyMNIST:
    train: dirty-train
    test: dirty-test
    clear: mnist-test
    ambiguous: ambiguous-test
    ood: [fashion-mnist, emnist-letters, omniglot]
finetune: {holdout: 0.1, head_batch_size: 32, head_steps: 3000, head_lr: 0.001, repulsion_images: 60000}
networks:
  scratch: {backbone: resnet18, mode: scratch, image_size: 28, epochs: 50, augment: none}
methods:
  map: {method: map}
  lle: {method: lle}
  rlle: {method: rlle}
  fs-rlle + train: {method: fs-rlle, repulsion: [train]}
  fs-rlle + kmnist: {method: fs-rlle, repulsion: [kmnist]}
  fs-rlle + patches: {method: fs-rlle, repulsion: [patches:4]}
  DE-5: {method: map, members: 5}
baselines: [max_softmax, max_logit, entropy, ddu, ddu_diagonal, laplace]
weight_rule: {nll_cost: 0.02}
notes:
  - The paper's Patches-8 is read as tiles of about 8 pixels, which is 4 by 4 of them.
published:
  DirtyMNIST, scratch:
    columns: [accuracy, nll, ece, auroc, aupr, ambiguous_auroc, ambiguous_aupr]
    rows:
      map: [80.78, 0.5591, 2.09]
      max_softmax: [null, null, null, 97.35, 96.47, 70.01, 46.04]
      max_logit: [null, null, null, 98.58, 98.68, 73.75, 52.88]
      entropy: [null, null, null, 97.57, 96.82, 73.76, 52.08]
      ddu: [null, null, null, 99.15, 99.80, 99.38, 99.61]
      ddu_diagonal: [null, null, null, 97.35, 98.98, 96.47, 96.25]
      laplace: [80.75, 0.5612, 1.97, 97.94, 99.31, 89.83, 88.94]
      lle: [83.51, 0.4838, 1.36, 98.46, 99.66, 92.01, 94.79]
      rlle: [83.51, 0.4839, 1.37, 98.63, 99.37, 93.32, 93.82]
      fs-rlle + train: [83.54, 0.4834, 1.31, 96.74, 97.41, 48.44, 29.41]
      fs-rlle + kmnist: [82.97, 0.4961, 0.92, 97.76, 99.55, 95.92, 97.25]
      fs-rlle + patches: [83.04, 0.4932, 1.20, 97.42, 99.44, 96.33, 97.56]
      DE-5: [83.32, 0.5024, 5.20, 97.70, 98.43, 88.80, 79.07]
claims:
  - {text: "ambiguous against OOD, fs-rlle with KMNIST > lle > entropy", metric: ambiguous_auroc, order: [fs-rlle + kmnist, lle, entropy]}
  - {text: "ambiguous against OOD, fs-rlle with patches > lle > entropy", metric: ambiguous_auroc, order: [fs-rlle + patches, lle, entropy]}
  - {text: "ambiguous against OOD, KMNIST gains over 3 points on lle", metric: ambiguous_auroc, order: [fs-rlle + kmnist, lle], by: 0.03}
  - {text: "clean against OOD, KMNIST loses under a point to lle", metric: auroc, order: [fs-rlle + kmnist, lle], by: -0.01}
  - {text: lle is over 10 points above repelling on the training data, metric: ambiguous_auroc, order: [lle, fs-rlle + train], by: 0.1}
presets:
  cpu:
    seeds: 3
    one_network: true
    data:
      # `skip` keeps the training and the held-out digits apart.
      mnist-train: {skip: 6000}
      mnist-val: {source: builtin:mnist:train, local: small/mnist.npz:train, limit: 6000}
      ambiguous-train: {source: null, between: mnist-train, learnt_from: mnist-train, limit: 5400, repeats: 10, stand_in_for: Ambiguous-MNIST}
      ambiguous-val: {between: mnist-val, learnt_from: mnist-train, limit: 600, repeats: 10}
      ambiguous-test: {source: null, between: mnist-test, learnt_from: mnist-train, limit: 6000, repeats: 10, stand_in_for: Ambiguous-MNIST}
      dirty-val: {join: [mnist-val, ambiguous-val]}
    tasks:
      DirtyMNIST: {val: dirty-val}
    finetune: {holdout: null, head_epochs: 5}
    networks:
      scratch: {backbone: resnet10-512, epochs: 4}
    methods:
      DE-5: null
    notes:
      - The network is a slim ResNet-10 with as many features as ResNet-18, and the seeds share it. There is no deep ensemble.
      - The paper's Patches-8 is read as tiles of about 8 pixels, which is 4 by 4 of them.
  reduced:
    seeds: 3
    weight_rule: null
    data:
      mnist-train: {limit: 6000}
      mnist-test: {limit: 2000}
      ambiguous-train: {source: null, between: mnist-train, learnt_from: mnist-train, limit: 2000, repeats: 3, stand_in_for: Ambiguous-MNIST}
      ambiguous-test: {source: null, between: mnist-test, learnt_from: mnist-train, limit: 1000, repeats: 2, stand_in_for: Ambiguous-MNIST}
      kmnist: {limit: 3000}
      fashion-mnist: {limit: 1000}
      emnist-letters: {limit: 1000}
      omniglot: {limit: 1000}
    finetune: {repulsion_images: 3000}
    networks:
      scratch: {backbone: resnet10-slim, epochs: 4}
