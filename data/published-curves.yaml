# Published runs on the whole One Billion Word Benchmark, which `bilm report --published` draws.
# All but the last are LSTMs of one direction and 2,048 cells, over word embeddings.
tokens_per_epoch: 798949912 # 768,648,884 words, and a marker for each of 30,301,028 sentences

# By epoch.
perplexity:
  GluonNLP, Adagrad: {1: 59.7, 2: 53.1, 3: 50.3, 5: 47.7, 10: 45.3}
  PyTorch_GBW_LM, Adam: {1: 48.8, 2: 46.5, 3: 45.3, 5: 42.7, 10: 39.98}
  Jozefowicz et al. 2016: {5: 47.5, 10: 45.0}
  Shazeer et al. 2017: {10: 44.7}
  ELMo, Peters et al. 2018: {9.62: 39.7} # its 10 epochs count no markers

# By step of 10,240 tokens, as the exponential of the loss, with 8,192 log-uniform negatives.
sampled_perplexity:
  GluonNLP, Adagrad: {2000: 195, 5000: 99, 10000: 70, 20000: 53.9, 40000: 44.4, 78000: 38.5}
tokens_per_step: 10240
