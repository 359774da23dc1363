# CDAC + HRDA + MIC, GTA5 to Cityscapes, MiT-B5. Our combination: it has no published figure.
#   python uda_seg/train.py --config gta_cdac_hrda_mic_mit_b5 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_hrda_mic_mit_b5.yaml
method: cdac
