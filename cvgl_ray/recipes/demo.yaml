description: What `cvgl demo` runs, a shorter steam-small
extends: steam-small
stages:
  self_train: {epochs: 8}
