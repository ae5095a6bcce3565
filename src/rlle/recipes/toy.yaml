title: Toy regression and classification
source: Section 6.1 and Figure 3 of the paper.
protocol: toy
seeds: 3
points: 200
fit_vectors: {hidden: [128, 128, 128], steps: 1200, lr: 0.002}
models:
  30 networks: {method: map, members: 30}
  30 heads, lle: {method: lle, heads: 30}
  30 heads, fs-rlle: {method: fs-rlle, heads: 30}
notes:
  - The paper gives the network and the 30 members, but not its data. The curve and the moons are ours.
  - The repulsion weight is the default of `fit_vectors`, which was chosen on these two problems.
claims:
  - {text: the heads spread five times as much away from the data as on it, metric: spread_ratio, order: ["30 heads, fs-rlle", 5]}
  - {text: they spread more there than the networks do, metric: spread_away, order: ["30 heads, fs-rlle", 30 networks]}
presets:
  reduced: {seeds: 1}
