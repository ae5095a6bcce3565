title: From scratch against pretrained on CIFAR-10 and CIFAR-100
source: Tables 6 to 8 of the paper.
protocol: compare
seeds: 5
data:
  cifar10-train: {source: builtin:cifar10:train, local: small/cifar10-train.parquet}
  cifar10-test: {source: builtin:cifar10:test, local: small/cifar10-test.parquet}
  cifar100-train: {source: builtin:cifar100:train}
  cifar100-test: {source: builtin:cifar100:test}
  textures: {source: builtin:dtd, local: textures}
  svhn: {source: builtin:svhn:test}
  places365: {source: builtin:places365}
  imagenet-o: {source: builtin:imagenet-o}
  country211: {source: builtin:country211:test}
  tiny-imagenet: {source: builtin:tiny-imagenet:test}
tasks:
  CIFAR-10: {train: cifar10-train, test: cifar10-test, ood: &ood [svhn, places365, imagenet-o, country211, tiny-imagenet]}
  CIFAR-100: {train: cifar100-train, test: cifar100-test, ood: *ood}
# With `resolution`, OOD and repulsion images are no sharper than CIFAR's.
finetune: {resolution: 32, holdout: 0.1, head_batch_size: 32, repulsion_images: 10000}
networks:
  scratch: {backbone: resnet50, mode: scratch, image_size: 32, epochs: 300, lr_drops: [150, 250], augment: shift-flip, head_lr: 0.0001}
  pretrained ResNet: {backbone: torchvision:resnet50.IMAGENET1K_V2, mode: joint, epochs: 10, augment: crop-flip, exposure_weight: 0}
  pretrained ViT: {backbone: torchvision:vit_b_16.IMAGENET1K_V1, mode: joint, epochs: 10, augment: crop-flip, exposure_weight: 0}
methods:
  map: {method: map}
  lle: {method: lle}
  rlle: {method: rlle}
  fs-rlle + textures: {method: fs-rlle, repulsion: [textures]}
  DE-5: {method: map, members: 5}
baselines: [max_softmax, max_logit, entropy, map + temperature, laplace, ddu_diagonal]
weight_rule: {nll_cost: 0.02}
counted:
  ResNet-50 at 32 px, 10 classes: {backbone: resnet50, scratch: true, classes: 10}
  ResNet-50 at 32 px, 100 classes: {backbone: resnet50, scratch: true, classes: 100}
  ResNet-50 at 224 px, 10 classes: {backbone: resnet50, classes: 10}
  ResNet-50 at 224 px, 100 classes: {backbone: resnet50, classes: 100}
  ViT-B/16, 10 classes: {backbone: vit_b_16, classes: 10}
  ViT-B/16, 100 classes: {backbone: vit_b_16, classes: 100}
notes:
  - The paper does not give its number of finetuning epochs, its augmentation or its version of ResNet-50's weights.
claims:
  - {text: DE-5 is more accurate than one network, metric: accuracy, order: [DE-5, map]}
  - text: fs-rlle detects better than lle
    metric: auroc
    order: [fs-rlle + textures, lle]
    # On CIFAR-10 from scratch, the paper's fs-rlle loses to lle.
    tables: ["CIFAR-10, pretrained ResNet", "CIFAR-10, pretrained ViT", "CIFAR-100, pretrained ResNet", "CIFAR-100, pretrained ViT"]
  - {text: fs-rlle gains over 3 points on lle, metric: auroc, order: [fs-rlle + textures, lle], by: 0.03, tables: ["CIFAR-100, scratch"]}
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
      places365: {local: scenes, limit: 10000}
      tiny-imagenet: {local: tiny-imagenet}
    tasks:
      CIFAR-10:
        val: cifar10-val
        ood: [places365, tiny-imagenet]
        trained:
          backbone: resnet20
          url: https://github.com/chenyaofo/pytorch-cifar-models/releases/download/resnet/cifar10_resnet20-4118986f.pt
          sha256: 4118986f0df73003d572b0e397f0ac7b3f60af1f31aff3d2da164536e36f6ec8
          local: networks/cifar10_resnet20-4118986f.pt
          mean: [0.4914, 0.4822, 0.4465]
          std: [0.2023, 0.1994, 0.201]
      CIFAR-100:
        val: cifar100-val
        ood: [places365, tiny-imagenet]
        trained:
          backbone: resnet56
          url: https://github.com/chenyaofo/pytorch-cifar-models/releases/download/resnet/cifar100_resnet56-f2eff4c8.pt
          sha256: f2eff4c8461ca1e0d39af83a65f7243bf7d29ec421efee3064bcee93a3caaa73
          local: networks/cifar100_resnet56-f2eff4c8.pt
          mean: [0.507, 0.4865, 0.4409]
          std: [0.2673, 0.2564, 0.2761]
    finetune: {holdout: null, resolution: null}
    networks:
      pretrained ResNet: null
      pretrained ViT: null
    methods:
      fs-rlle + patches: {method: fs-rlle, repulsion: [patches:4]}
      DE-5: null
    counted: null
    notes:
      - The networks are smaller than the paper's ResNet-50, with 64 features against 2,048, and have no spectral normalisation.
      - Two of the paper's five OOD sets are measured. The pretrained networks and the deep ensemble are left out.
      - With --data, pictures of MiniPlaces take the place of Places365.
      - The paper has no row for patches here, and none for a temperature.
  reduced:
    seeds: 2
    weight_rule: null
    data:
      cifar10-train: {limit: 5000}
      cifar10-test: {limit: 1000}
      cifar100-test: {local: small/cifar100-test.parquet, limit: 1000}
      textures: {limit: 450}
      objects: {local: objects, stand_in_for: the paper's OOD sets}
      scenes: {local: scenes, stand_in_for: the paper's OOD sets}
    tasks:
      CIFAR-10: {ood: [objects, scenes], near: cifar100-test}
      CIFAR-100: null
    networks:
      scratch: {backbone: resnet10-slim, epochs: 10, lr_drops: null, head_steps: 3000, head_lr: 0.001}
      pretrained ResNet: {backbone: resnet18.a1_in1k, image_size: 128, mode: heads, epochs: null}
      pretrained ViT: null
    notes:
      - Both networks are far smaller than the paper's, the pretrained one is frozen, and CIFAR-100 is only an OOD set.
published:
  parameters:
    columns: [parameters, ensemble_parameters, head_parameters]
    rows:
      ResNet-50 at 32 px, 10 classes: [20.74, 103.72, 0.20]
      ResNet-50 at 32 px, 100 classes: [20.93, 104.64, 2.05]
      ResNet-50 at 224 px, 10 classes: [23.53, null, 0.20]
      ResNet-50 at 224 px, 100 classes: [23.71, null, 2.05]
      ViT-B/16, 10 classes: [85.81, null, 0.077]
      ViT-B/16, 100 classes: [85.88, null, 0.77]
  CIFAR-10, scratch:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [94.93, 0.1992]
      max_softmax: [null, null, 88.71, 86.12]
      max_logit: [null, null, 88.97, 87.93]
      entropy: [null, null, 89.04, 87.24]
      laplace: [94.93, 0.1886, 89.22, 87.01]
      ddu_diagonal: [null, null, 90.90, 87.54]
      lle: [94.67, 0.2005, 88.91, 86.9]
      rlle: [94.66, 0.2005, 89.15, 87.76]
      fs-rlle + textures: [94.77, 0.1923, 88.36, 86.52]
      DE-5: [96.10, 0.1247, 91.15, 87.24]
  CIFAR-10, pretrained ResNet:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [96.39, 0.1171]
      max_softmax: [null, null, 93.45, 91.63]
      max_logit: [null, null, 93.08, 90.07]
      entropy: [null, null, 94.19, 93.36]
      laplace: [96.24, 0.1180, 95.97, 96.11]
      ddu_diagonal: [null, null, 87.4, 88.54]
      lle: [96.49, 0.1138, 94.85, 94.36]
      rlle: [96.44, 0.1151, 94.02, 92.48]
      fs-rlle + textures: [96.38, 0.1214, 94.95, 95.10]
  CIFAR-10, pretrained ViT:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [98.29, 0.0757]
      max_softmax: [null, null, 97.07, 96.91]
      max_logit: [null, null, 97.92, 98.34]
      entropy: [null, null, 97.3, 97.49]
      laplace: [98.27, 0.0641, 97.99, 98.48]
      ddu_diagonal: [null, null, 94.90, 94.41]
      lle: [98.02, 0.0797, 97.43, 97.92]
      rlle: [98.26, 0.0705, 97.69, 98.15]
      fs-rlle + textures: [98.30, 0.0732, 97.78, 98.33]
  CIFAR-100, scratch:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [79.74, 0.8087]
      max_softmax: [null, null, 79.54, 76.74]
      max_logit: [null, null, 80.13, 77.23]
      entropy: [null, null, 80.29, 77.36]
      laplace: [79.67, 0.7873, 81.27, 78.43]
      ddu_diagonal: [null, null, 80.26, 76.92]
      lle: [79.00, 0.8133, 79.83, 77.37]
      rlle: [79.00, 0.8133, 80.45, 78.24]
      fs-rlle + textures: [78.69, 0.8227, 84.05, 81.0]
      DE-5: [82.88, 0.6270, 79.04, 75.28]
  CIFAR-100, pretrained ResNet:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [81.86, 0.6852]
      max_softmax: [null, null, 80.33, 77.83]
      max_logit: [null, null, 75.28, 71.68]
      entropy: [null, null, 82.29, 80.25]
      laplace: [80.83, 0.7501, 86.35, 85.32]
      ddu_diagonal: [null, null, 72.09, 71.44]
      lle: [81.99, 0.6722, 83.19, 81.85]
      rlle: [81.98, 0.6768, 83.57, 80.7]
      fs-rlle + textures: [81.90, 0.6809, 84.62, 83.81]
  CIFAR-100, pretrained ViT:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [88.16, 0.5604]
      max_softmax: [null, null, 85.09, 83.23]
      max_logit: [null, null, 89.32, 89.24]
      entropy: [null, null, 86.22, 85.7]
      laplace: [86.94, 0.6191, 89.91, 89.16]
      ddu_diagonal: [null, null, 87.19, 85.01]
      lle: [88.17, 0.5671, 87.45, 86.88]
      rlle: [88.28, 0.5574, 87.92, 87.75]
      fs-rlle + textures: [87.09, 0.5870, 87.87, 88.15]
