# CDAC + HRDA + MIC, SYNTHIA to Cityscapes, MiT-B5. Our combination: it has no published figure.
#   python uda_seg/train.py --config synthia_cdac_hrda_mic_mit_b5 --source SYNTHIA --target CITYSCAPES --out RUN
__include__: synthia_hrda_mic_mit_b5.yaml
method: cdac
