# `mini-adam` for a small corpus of running text that is read several times, such as the Penn
# Treebank. docs/recipes.md has its result.
base: mini-adam
train: {epochs: 6, dropout: 0.2, shuffle: false}
