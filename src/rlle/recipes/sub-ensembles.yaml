title: An ensemble against a sub-ensemble in one time budget
source: From probly's ensemble and sub-ensemble notebook.
protocol: budget
seeds: 2
seconds: 60
data:
  train: {source: builtin:mnist:train, local: small/mnist.npz:train}
  test: {source: builtin:mnist:test, local: small/mnist.npz:test}
  ood: {source: builtin:fashion-mnist:test, local: small/fashion_mnist.npz}
  kmnist: {source: builtin:kmnist:train, local: small/kmnist.npz}
# One epoch for each network and for each head, in batches of the same size.
finetune:
  {backbone: mlp, mode: scratch, image_size: 28, optimizer: adam, backbone_lr: 0.001, epochs: 1, batch_size: 64,
   augment: none, head_epochs: 1, head_steps: 1, head_batch_size: 64, holdout: 0.01, repulsion_images: 5000}
arms:
  ensemble: {fill: members, finetune: {method: map}}
  sub-ensemble: {fill: heads, finetune: {method: sub-ensemble}}
  fs-rlle: {finetune: {method: fs-rlle, heads: 30, repulsion: [kmnist]}}
notes:
  - The notebook has batches of 16 and a constant rate, and trains the sub-ensemble's backbone outside its budget.
  - fs-rlle has 30 heads, because its kernel grows with their square. Time nothing else while this runs.
published:
  one budget:
    columns: [members, per_network, known_mi, strange_mi]
    rows:
      ensemble: [6, null, 0.0275, 0.1259]
      sub-ensemble: [15, 2.5, 0.0060, 0.0373]
claims:
  - {text: at least 25 heads fit for each network, metric: per_network, order: [sub-ensemble, 25], by: -0.000001}
  - {text: the sub-ensemble has the ensemble's accuracy to half a point, metric: accuracy, order: [sub-ensemble, ensemble], by: -0.005}
  - {text: its backbone and heads stay within a minute, metric: seconds, order: [60, sub-ensemble], by: -0.000001}
presets:
  reduced: {seeds: 1}
