import re

from geoattack.cli import demo


def test_every_attack_of_the_demo_costs_accuracy(capsys):
    demo.main()
    output = capsys.readouterr().out
    accuracies = [float(number) for number in re.findall(r"([\d.]+)%", output)]
    for clean, *attacked in (accuracies[:4], accuracies[4:]):
        assert clean > 80 and len(attacked) >= 3 and max(attacked) < clean - 10
    assert "Back end: " in output
