from tests.ranks.launch import torchrun


def test_two_bert_passes_fail_only_when_ddps_buffer_broadcast_counts_as_a_change():
    """The cause that `docs/troubleshooting.md` gives. The `embedding_pairs` scenario makes the same two passes."""
    output = torchrun(2, "-m", "tests.ranks.two_passes").stdout
    assert output.count("as it is: trains") == output.count("unguarded, no broadcast: trains") == 2, output
    assert "unguarded: one of the variables needed for gradient computation" in output, output
