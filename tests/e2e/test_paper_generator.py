"""The paper's GAN, whose checkpoints take 165 MB each."""

from support.synthesis_studies import add_settings, make_synthesis_plan, train_with_and_without_interruption


def test_resumed_training_gives_identical_weights(tmp_path, synthesis_config, capsys):
    settings = add_settings(
        synthesis_config.replace("image_px = 32", "image_px = 64"), "architectures = ['paper']"
    )
    plan = make_synthesis_plan(tmp_path, settings + "[synthesis.paper]\niterations = 3\nbatch_size = 2")
    uninterrupted_digest, resumed_digest = train_with_and_without_interruption(plan)
    assert resumed_digest == uninterrupted_digest
    assert "after iteration 2" in capsys.readouterr().out
