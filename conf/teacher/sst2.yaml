_target_: distill.models.huggingface
name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
pretrained: true
