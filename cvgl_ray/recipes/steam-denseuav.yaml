description: STEAM adapted to DenseUAV, untuned; no paper has this row
extends: steam-university
stages:
  self_train:
    # A place has three photos and six satellite images, so the runner-up is often right too and margins are small.
    selector: {neighbors: 3, threshold: 0.01}
