source("common.R")
library(survival)

bmt <- transform(read_table("bmt"), months = ceiling(t / 30))
bmt$w <- ifelse(bmt$d == 1, 1, 0.1 + 0.8 * exp(-bmt$t / 1000))
terms <- c("age", "donor_age", "mtx")
times <- c(3, 12, 24, 50)

case <- function(ties, kind) {
  bmt$weight <- switch(kind, caseweights = 1 + (1:nrow(bmt) - 1) %% 3 / 2, offset = 1, bmt$w)
  formula <- reformulate(c(terms, if (kind != "weights") "offset(log(w))"), "Surv(months, d)")
  fit <- coxph(formula, bmt, weight, ties = ties, robust = FALSE, eps = 1e-11, model = TRUE)
  fields <- list(
    model = list(terms = terms, extra_case_weight = kind == "caseweights"),
    settings = list(ties = ties),
    coefficients = as.list(coef(fit)),
    model_based_se = as.list(sqrt(diag(vcov(fit)))),
    partial_loglik_at_zero = fit$loglik[1],
    partial_loglik = fit$loglik[2]
  )
  if (kind != "weights") return(fields)
  baseline <- summary(survfit(fit, data.frame(age = 0, donor_age = 0, mtx = 0)), times)$cumhaz
  c(fields, list(times = times, baseline_cumulative_hazard_at_x_zero = baseline))
}

grid <- expand.grid(
  kind = c("caseweights", "offset", "weights"), ties = c("breslow", "efron"),
  stringsAsFactors = FALSE
)
write_cases(
  "coxph", "survival",
  paste(
    "The Cox step on bmt, in whole months to force ties. The chances w of being uncured enter as",
    "case weights, as an offset, or as an offset beside other case weights."
  ),
  setNames(Map(case, grid$ties, grid$kind), paste(grid$ties, grid$kind, sep = "_"))
)
