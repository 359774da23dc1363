# CDAC + HRDA + MIC, Cityscapes to ACDC, MiT-B5. Our combination: it has no published figure.
#   python uda_seg/train.py --config acdc_cdac_hrda_mic_mit_b5 --source CITYSCAPES --target ACDC --out RUN
__include__: acdc_hrda_mic_mit_b5.yaml
method: cdac
