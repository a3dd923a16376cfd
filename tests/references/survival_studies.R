source("common.R")
suppressMessages({
  library(survival)
  library(metafor)
})

# Firth's estimate, by a general optimiser on coxph's likelihood and information.
own_fit <- function(rows, formula, ties) {
  at <- function(beta) coxph(formula, rows, ties = ties, init = beta, iter.max = 0)
  penalized <- function(beta) {
    fit <- at(beta)
    -fit$loglik[1] + c(determinant(fit$var)$modulus) / 2
  }
  start <- 0 * coef(coxph(formula, rows, iter.max = 0))
  beta <- nlminb(start, penalized)$par
  beta <- polish(beta, function(b) numDeriv::grad(penalized, b))
  c(estimate = unname(beta[1]), std_err = sqrt(at(beta)$var[1, 1]))
}

case <- function(data, formula, group, ties = "efron") {
  rows <- read_table(data)
  own <- sapply(split(rows, rows[[group]]), own_fit, as.formula(formula), ties)
  pooled <- rma(own[1, ], sei = own[2, ], test = "knha", control = list(threshold = 1e-12))
  ranking <- coxph(as.formula(formula), rows)
  agreement <- concordance(ranking)
  list(
    data = data, formula = formula, group = group, ties = ties,
    estimate = unname(own[1, ]), std_err = unname(own[2, ]),
    pooled = unlist(coef(summary(pooled))[c("estimate", "se", "df", "ci.lb", "ci.ub", "pval")]),
    prediction_interval = unlist(unclass(predict(pooled))[c("pi.lb", "pi.ub")]),
    tau = sqrt(pooled$tau2), i_squared = pooled$I2 / 100, q = pooled$QE,
    coefficients = as.list(coef(ranking)),
    concordance = agreement$concordance, concordance_variance = agreement$var
  )
}

write_cases(
  "survival_studies", c("survival", "metafor"),
  "The first term's Firth estimate in each group, pooled by rma; and the concordance of coxph.",
  list(
    efron = case("clinics", "Surv(stop, event) ~ arm + age", "clinic"),
    breslow = case("clinics", "Surv(stop, event) ~ arm + age", "clinic", "breslow"),
    strata = case("clinics", "Surv(stop, event) ~ arm + age + strata(sex)", "clinic"),
    start_stop = case("clinics", "Surv(start, stop, event) ~ age + arm + strata(sex)", "clinic")
  )
)
