"""Which way a metric is better, where its name says so."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOWER = _words(
    """loss losses logloss error errors err perplexity ppl bits nats bpb bpc bpd nll xent crossentropy bce
    mse rmse rmsle msle mae mape smape wer cer eer fid lpips ece brier regret cost latency seconds runtime"""
)
_HIGHER = _words(
    """accuracy accuracies acc fscore auc auroc auprc precision recall bleu rouge rougel meteor chrf map
    iou miou dice psnr ssim ndcg mrr mcc reward rewards throughput loglikelihood"""
)
# Metrics of several words, each with a word above that goes the same way.
_PHRASES = {
    r"neg(ative)? log likelihood|cross entropy|bits per (byte|char|character|token|word|dim)": "loss",
    r"log likelihood|exact match|f 1|r 2|rouge (l|lsum)|(success|win) rate": "accuracy",
}
# These may follow the metric's own word without changing what is measured: "Loss/val", "error_rate".
_QUALIFIERS = _words(
    """val valid validation test eval dev train training best final last mean avg average median min max
    top at k epoch step rate score value pct percent macro micro weighted norm ema total"""
)
# These make another quantity of a metric: "neg_log_loss", "time_to_accuracy", "std_loss".
_MODIFIERS = _words(
    """neg negative negated minus inv inverse inverted reciprocal not non no without to per over vs of in
    until delta diff change gap drop gain lost saved reduced reduction decrease increase improvement
    relative std stdev sd var variance standard grad forget"""
)
_SPLITS = "val|valid|test|eval|train"


def lower_is_better(metric: str) -> bool | None:
    """True for a name such as "val/loss", False for one such as "top1Accuracy", and None if it does not say.

    The last word that is more than a qualifier decides, so "loss_scale" and "accuracy_drop" give None.
    So does a name that holds arithmetic, a negation, or metrics of both kinds.
    """
    if re.search(r"^\W*[-−]|^\W*1\s*[-−/]|\s[-−/]\s|[+*]", metric):
        return None
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[A-Z]{3})", " ", metric.replace("IoU", "iou")).lower()
    text = " ".join(re.findall(r"[^\W\d_]+|\d+", spaced))
    text = re.sub(rf"\b({_SPLITS})(?=(loss|acc|accuracy|err|error|ppl)\b)", r"\1 ", text)
    for phrase, word in _PHRASES.items():
        text = re.sub(rf"\b({phrase})\b", word, text)
    words = [word for word in text.split() if word not in _QUALIFIERS and not word.isdigit()]
    if not words or words[-1] not in _LOWER | _HIGHER or _MODIFIERS.intersection(words):
        return None
    lower = words[-1] in _LOWER
    return None if (_HIGHER if lower else _LOWER).intersection(words) else lower
