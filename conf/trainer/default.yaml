epochs: 50
batch_size: 64
