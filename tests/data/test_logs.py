import gzip

import pytest

from torchbandits.data.logs import read_log

CLEAN = "arm,reward,propensity,age\n" + "NA,1,0.5,30\nb,0,0.25,41\nNA,0,0.5,41\nb,1,0.75,30\n" * 3


def log_of(tmp_path, content, **options):
    path = tmp_path / "log.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    log = read_log(path, **options)
    return log.arms, log.arm.tolist(), log.reward.tolist(), log.propensity.tolist()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n\r\n"),
        "Clicks\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("arm,reward", "Arm , REWARD"),
        CLEAN.replace(",1,", ",True,").replace(",0,", ",False,"),
        gzip.compress(CLEAN.replace(",", "\t").encode(), mtime=0),
    ],
)
def test_a_log_as_people_save_it_gives_the_clean_result(tmp_path, content):
    assert log_of(tmp_path, CLEAN)[:2] == (("NA", "b"), [0, 1] * 6)
    assert log_of(tmp_path, content) == log_of(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "b,1,0,30\n", "row 14.*propensity"),
        (CLEAN + "b,1,1.5,30\n", "row 14.*propensity"),
        (CLEAN + "b,,0.5,30\n", "row 14.*reward"),
        (CLEAN.replace("reward", "click"), "`reward=reward`"),
        (CLEAN + 'b,1,"0,5",30\n', "row 14.*`decimal="),
    ],
)
def test_a_faulty_log_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        log_of(tmp_path, content)
