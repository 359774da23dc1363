# The bridge's second half: CDAC and MIC from the run of pretrain's `bridge`, on any of the three benchmarks.
# Our combination: it has no published figure, and has not been run in full.
#   python uda_seg/train.py --config bridge --backbone BRIDGED --source GTA5 --target CITYSCAPES --out RUN
__include__: _light_beit_b.yaml
method: cdac
backbone: null  # it must be given
