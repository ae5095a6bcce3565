# A classifier that you have: its labels stay, and it gains verdicts. Add --backbone, --weights and --classes.
# --data is images like those it was made for, which it did not train on. They need no labels.
unlabelled: true
repulsion: [builtin:generated, builtin:patches]
