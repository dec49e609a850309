# The One Billion Word Benchmark (Chelba et al. 2013), as `benchmark:lm1b` reads it.
# The size and checksum are the ones that TensorFlow Datasets records for this archive.
url: https://www.statmt.org/lm-benchmark/1-billion-word-language-modeling-benchmark-r13output.tar.gz
bytes: 1792209805
sha256: 01ba60381110baf7f189dfd2b8374de371e8c9a340835793f190bdae9e90a34e

# Shard 00000 of the 100 is the source of the held-out shards. It lies in their folder, under the
# training shards' kind of name, and is never read.
train: {pattern: "news.en-{:05}-of-00100", first: 1, last: 99}
heldout: {pattern: "news.en.heldout-{:05}-of-00050", first: 0, last: 49}
test_shard: 0
validation_shard: 1

# The official vocabulary, from the address in bilm-tf's README. No checksum of it is published, so
# it is checked by its number of words, markers included.
vocabulary_url: https://s3-us-west-2.amazonaws.com/allennlp/models/elmo/vocab-2016-09-10.txt
vocabulary: 793471
# The rule that it was made by, though on other text than these shards. It serves without the file.
min_count: 3

# Peters et al. (2018): the average of the forward and backward perplexities.
paper_perplexity: 39.7
