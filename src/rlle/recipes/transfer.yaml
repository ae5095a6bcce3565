title: Finetuning pretrained networks on Food-101 and Stanford Cars
source: Tables 2 and 3 of the paper.
protocol: compare
seeds: 5
data:
  food-train: {source: builtin:food101:train}
  food-test: {source: builtin:food101:test}
  cars-train: {source: builtin:stanford-cars:train}
  cars-test: {source: builtin:stanford-cars:test}
  textures: {source: builtin:dtd, local: textures}
  imagenet: {source: builtin:imagenet-21k}
  svhn: {source: builtin:svhn:test}
  places365: {source: builtin:places365}
  imagenet-o: {source: builtin:imagenet-o}
  country211: {source: builtin:country211:test}
  tiny-imagenet: {source: builtin:tiny-imagenet:test}
tasks:
  Food-101: {train: food-train, test: food-test, ood: &ood [svhn, places365, imagenet-o, country211, tiny-imagenet]}
  Stanford Cars: {train: cars-train, test: cars-test, ood: *ood}
finetune:
  {mode: joint, epochs: 10, holdout: 0.1, head_batch_size: 32, head_steps: 3000, head_lr: 0.001, backbone_lr: 0.00001,
   augment: crop-flip, exposure_weight: 0}
networks:
  ResNet-18: {backbone: torchvision:resnet18.IMAGENET1K_V1}
  ResNet-50: {backbone: torchvision:resnet50.IMAGENET1K_V2}
  ViT-B/16: {backbone: torchvision:vit_b_16.IMAGENET1K_V1}
methods:
  map: {method: map}
  lle: {method: lle}
  rlle: {method: rlle}
  fs-rlle + textures: {method: fs-rlle, repulsion: [textures]}
  fs-rlle + imagenet: {method: fs-rlle, repulsion: [imagenet]}
baselines: [max_softmax, max_logit, entropy, laplace, ddu_diagonal]
notes:
  - The paper does not give its number of epochs, its augmentation or its version of ResNet-50's weights.
claims:
  - {text: "on far OOD, fs-rlle with textures > lle", metric: auroc, order: [fs-rlle + textures, lle]}
  - {text: "on far OOD, fs-rlle with ImageNet > lle", metric: auroc, order: [fs-rlle + imagenet, lle]}
  - {text: with textures it keeps the accuracy of lle to a point, metric: accuracy, order: [fs-rlle + textures, lle], by: -0.01}
  - text: with ImageNet it keeps the accuracy of lle to a point
    metric: accuracy
    order: [fs-rlle + imagenet, lle]
    by: -0.01
    # On Food-101, the paper's ResNets lose more.
    tables: ["Food-101, ViT-B/16", "Stanford Cars, ResNet-18", "Stanford Cars, ResNet-50", "Stanford Cars, ViT-B/16"]
  - {text: "textures remove over a third of lle's far error", metric: auroc, order: [fs-rlle + textures, lle], removes: 0.3334, tables: ["Food-101, ResNet-18"]}
  - {text: "ImageNet removes over half of lle's far error", metric: auroc, order: [fs-rlle + imagenet, lle], removes: 0.5, tables: ["Food-101, ResNet-18"]}
presets:
  cpu:
    seeds: 3
    data:
      # `skip` keeps these two apart.
      food-train: {source: builtin:food101, local: food101, skip: 25250}
      food-test: {source: builtin:food101, local: food101, limit: 25250}
      food-third: {source: builtin:food101, local: food101, skip: 25250, limit: 24000}
      imagenet: {source: builtin:tiny-imagenet:test, local: tiny-imagenet, stand_in_for: ImageNet-21k}
      places365: {local: scenes, limit: 10000}
      cifar10-test: {source: builtin:cifar10:test, local: cifar10/test, stand_in_for: SVHN}
    tasks:
      Food-101:
        ood: [places365, cifar10-test]
        methods: [map, lle, rlle, fs-rlle + textures, fs-rlle + imagenet]
      Food-101 in joint mode:
        train: food-third
        test: food-test
        ood: [places365, cifar10-test]
        finetune: {mode: joint, epochs: 1, image_size: 64, backbone_lr: 0.0001}
        methods: [lle, fs-rlle + textures, exposed + textures]
      Stanford Cars: null
    finetune: {mode: heads, epochs: null, image_size: 128, resolution: 64, head_epochs: 5, repulsion_images: 10000}
    networks:
      ResNet-18: {backbone: resnet18.a1_in1k}
      ResNet-50: null
      ViT-B/16: null
    methods:
      exposed + textures: {method: fs-rlle, repulsion: [textures], exposure_weight: 0.5}
    notes:
      - Every picture is brought down to 64 pixels. The backbone is frozen, or trains for one epoch on a third of the images. So the accuracy is far below the paper's.
      - The row `exposed` has rlle's default loss, and the others have the paper's.
      - With --data, pictures of MiniPlaces take the place of Places365.
      - Food-101 is split at random, in the published proportions. Stanford Cars and the larger networks are left out.
  reduced:
    seeds: 2
    data:
      clothing-train: {local: clothing/train, stand_in_for: Food-101}
      clothing-test: {local: clothing/test}
      clothing-unseen: {local: clothing/unseen}
      grocery-train: {local: grocery/train, stand_in_for: Stanford Cars}
      grocery-test: {local: grocery/test}
      grocery-unseen: {local: grocery/unseen}
      imagenet: {source: null, local: photos, stand_in_for: "ImageNet-21k, as photos of ImageNet-1k"}
      objects: {local: objects, stand_in_for: the paper's OOD sets}
      scenes: {local: scenes, stand_in_for: the paper's OOD sets}
    tasks:
      Food-101: null
      Stanford Cars: null
      clothing: {train: clothing-train, test: clothing-test, near: clothing-unseen, ood: [objects, scenes]}
      grocery: {train: grocery-train, test: grocery-test, near: grocery-unseen, ood: [objects, scenes]}
    finetune: {mode: heads, epochs: null, holdout: null}
    networks:
      ResNet-18: {backbone: resnet18.a1_in1k}
      ResNet-50: {backbone: resnet50.a1_in1k}
      ViT-B/16: null
    notes:
      - The backbones are frozen, and ViT-B/16 is left out.
published:
  Food-101, ResNet-18:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [75.85, 0.9357]
      max_softmax: [null, null, 93.55, 83.70]
      max_logit: [null, null, 71.38, 45.76]
      entropy: [null, null, 95.53, 88.34]
      laplace: [75.66, 0.9083, 89.08, 77.56]
      ddu_diagonal: [null, null, 50.27, 35.30]
      lle: [75.81, 0.9347, 87.11, 70.54]
      rlle: [75.87, 0.9292, 90.54, 74.80]
      fs-rlle + textures: [75.89, 0.9342, 95.70, 90.03]
      fs-rlle + imagenet: [73.68, 1.0386, 98.25, 93.61]
  Food-101, ResNet-50:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [82.44, 0.7216]
      max_softmax: [null, null, 90.04, 76.93]
      max_logit: [null, null, 38.84, 31.20]
      entropy: [null, null, 92.71, 83.13]
      laplace: [82.06, 0.7795, 99.09, 96.79]
      ddu_diagonal: [null, null, 86.82, 76.99]
      lle: [82.54, 0.7218, 96.19, 90.96]
      rlle: [82.67, 0.7156, 97.33, 91.25]
      fs-rlle + textures: [82.58, 0.7227, 97.93, 94.43]
      fs-rlle + imagenet: [81.26, 0.6802, 99.33, 96.40]
  Food-101, ViT-B/16:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [83.03, 0.7887]
      max_softmax: [null, null, 94.74, 86.25]
      max_logit: [null, null, 99.11, 96.82]
      entropy: [null, null, 96.96, 92.06]
      laplace: [84.35, 0.6400, 99.41, 98.02]
      ddu_diagonal: [null, null, 98.68, 96.52]
      lle: [83.31, 0.7846, 98.36, 95.37]
      rlle: [82.79, 0.7987, 98.66, 95.78]
      fs-rlle + textures: [82.81, 0.8031, 98.83, 96.76]
      fs-rlle + imagenet: [83.07, 0.6436, 99.40, 97.98]
  Stanford Cars, ResNet-18:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [64.68, 1.3272]
      max_softmax: [null, null, 86.99, 84.77]
      max_logit: [null, null, 67.46, 65.73]
      entropy: [null, null, 90.31, 88.34]
      laplace: [61.01, 1.7946, 95.81, 97.16]
      ddu_diagonal: [null, null, 50.27, 35.3]
      lle: [66.57, 1.2438, 93.95, 95.58]
      rlle: [66.60, 1.2426, 94.56, 95.96]
      fs-rlle + textures: [66.54, 1.2426, 99.23, 99.48]
      fs-rlle + imagenet: [66.52, 1.2443, 99.68, 99.56]
  Stanford Cars, ResNet-50:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [69.20, 1.1758]
      max_softmax: [null, null, 92.14, 92.64]
      max_logit: [null, null, 10.82, 44.88]
      entropy: [null, null, 95.37, 95.77]
      laplace: [56.67, 2.4190, 95.27, 93.72]
      ddu_diagonal: [null, null, 67.01, 71.96]
      lle: [69.76, 1.1539, 96.37, 95.74]
      rlle: [69.96, 1.1496, 98.51, 98.0]
      fs-rlle + textures: [70.05, 1.1538, 98.87, 98.98]
      fs-rlle + imagenet: [69.97, 1.1503, 99.63, 99.28]
  Stanford Cars, ViT-B/16:
    columns: [accuracy, nll, auroc, aupr]
    rows:
      map: [80.62, 0.7079]
      max_softmax: [null, null, 98.90, 99.10]
      max_logit: [null, null, 99.56, 99.67]
      entropy: [null, null, 99.63, 99.77]
      laplace: [74.67, 1.6946, 99.42, 99.31]
      ddu_diagonal: [null, null, 99.90, 99.95]
      lle: [81.19, 0.6909, 99.67, 99.81]
      rlle: [81.12, 0.6932, 99.79, 99.88]
      fs-rlle + textures: [81.20, 0.6916, 99.87, 99.93]
      fs-rlle + imagenet: [81.17, 0.6913, 99.95, 99.96]
