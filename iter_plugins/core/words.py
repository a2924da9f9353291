"""The words that BM25 matches, and their weights in a query."""

from __future__ import annotations

import tantivy

_QUESTION_SHARE = 0.75
# A longer question is scaled down to weigh as much as one of this many terms.
_QUESTION_TERMS = 12
_MOST_TERMS = 128
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
ANALYZER = (
    tantivy.TextAnalyzerBuilder(
        tantivy.Tokenizer.regex(rf"[{_UNSPACED}]|[\p{{L}}\p{{N}}\p{{M}}--{_UNSPACED}]+")
    )
    .filter(tantivy.Filter.remove_long(80))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stopword("english"))
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)


def weighted_terms(query: str, question: str, context_weight: float) -> dict[str, float]:
    weights = dict.fromkeys(_terms(query), 1.0)
    if context_weight and (terms := _terms(question)):
        weight = context_weight * _QUESTION_SHARE * min(1, _QUESTION_TERMS / len(terms))
        weights |= {term: weights.get(term, 0) + weight for term in terms}
    return weights


def _terms(text: str) -> list[str]:
    return list(dict.fromkeys(ANALYZER.analyze(text)))[:_MOST_TERMS]
