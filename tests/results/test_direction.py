import pytest

from actlab import judge
from actlab.results import lower_is_better

LOWER = """loss,val_loss,val/loss,eval_loss,valLoss,Loss/val,val loss,VAL-LOSS,valloss,error,top-1 error (%)
error_rate,perplexity,wikitext_ppl,bits per byte,val_bpb,testRMSE,negative log-likelihood,cross_entropy
metrics.val_loss,val_loss_epoch,mean_squared_error,latency,WER"""
HIGHER = """accuracy,val_acc,top1Accuracy,acc@5,f1,macro_F1,f1_score,val/mIoU,mAP,rougeL,roc_auc,r2_score
log_likelihood,hellaswag/acc_norm,exact_match"""
SILENT = """score,,x,glossary,lossless,accumulation,loss_scale,neg_log_loss,neg_mean_squared_error,-loss,1-acc
1 - accuracy,1/loss,accuracy_drop,drop in accuracy,accuracy_loss,error_reduction,time_to_accuracy,std_acc
loss_std,損失,tokens_per_seconds,entropy"""


@pytest.mark.parametrize(("names", "expected"), [(LOWER, True), (HIGHER, False), (SILENT, None)])
def test_a_name_gives_its_direction_or_none(names, expected):
    assert [name for name in names.replace("\n", ",").split(",") if lower_is_better(name) != expected] == []


SCORES = {"gelu": [2.0, 2.01, 1.99], "relu2": [1.0, 1.01, 0.99]}


def test_judge_follows_the_name_unless_told_otherwise():
    def verdict(**options):
        return judge(SCORES, **options).comparisons[0].verdict

    assert verdict(metric="val_loss") == verdict(lower_is_better=True) == "better"
    assert verdict() == verdict(metric="val_loss", lower_is_better=False) == "worse"


def test_a_name_that_does_not_say_is_not_judged_silently():
    with pytest.warns(UserWarning, match="lower_is_better"):
        result = judge(SCORES, metric="drift")
    assert "'drift' does not say" in result.to_dict()["notes"][0]
    assert not judge(SCORES, metric="drift", lower_is_better=False).to_dict()["notes"]
