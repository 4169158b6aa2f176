"""What the benchmarks on BANKING77 share: its subsets, and the TF-IDF baseline."""

from random import Random

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

TEN_INTENTS = (
    *("card_arrival", "change_pin", "exchange_rate", "lost_or_stolen_card", "declined_card_payment"),
    *("request_refund", "top_up_failed", "terminate_account", "pending_transfer", "activate_my_card"),
)


def intents(rows: pd.DataFrame, name: str) -> list[str]:
    """`ten`, `all`, or `random-N`: ten of the other intents, drawn with the seed N."""
    every = sorted(set(rows.category))
    if name.startswith("random-"):
        return Random(int(name.removeprefix("random-"))).sample([x for x in every if x not in TEN_INTENTS], 10)
    return every if name == "all" else list(TEN_INTENTS)


def tf_idf(rows: pd.DataFrame, **options) -> GridSearchCV:
    """Logistic regression, with its strength and n-grams chosen by cross-validation on the training rows."""
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(max_iter=1000, **options))
    grid = {"tfidfvectorizer__ngram_range": [(1, 1), (1, 2)], "logisticregression__C": [1, 10, 100]}
    scoring = "balanced_accuracy" if options else "accuracy"
    return GridSearchCV(model, grid, cv=3, scoring=scoring).fit(rows.text, rows.category)


def without_repeats(test: pd.DataFrame, training: pd.DataFrame) -> pd.DataFrame:
    """Neither Sapwood nor the baseline is scored on a row that it was trained on."""
    return test[~test.text.str.strip().isin(training.text.str.strip())]
