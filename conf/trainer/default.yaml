epochs: 100
batch_size: 64
