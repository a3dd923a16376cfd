source("common.R")
suppressMessages(library(metafor))

pool <- function(estimates, variances) {
  fit <- function(test) rma(estimates, variances, test = test, control = list(threshold = 1e-12))
  knha <- fit("knha")
  spread <- confint(knha, control = list(tol = 1e-12))$random
  list(
    weights = unname(weights(knha)) / 100,
    knha = unlist(coef(summary(knha))[c("estimate", "se", "df", "ci.lb", "ci.ub", "pval")]),
    adhoc_limits = unlist(fit("adhoc")[c("ci.lb", "ci.ub")]),
    prediction_interval = unlist(unclass(predict(knha))[c("pi.lb", "pi.ub")]),
    tau = spread["tau", ],
    i_squared = spread["I^2(%)", ] / 100,
    q = knha$QE,
    q_pvalue = knha$QEp
  )
}

# In a 2 by 2 table, Firth's estimate adds a half to each cell.
arm <- function(ill, n) {
  p <- (ill + 0.5) / (n + 1)
  cbind(qlogis(p), 1 / (n * p * (1 - p)))
}
bcg <- read_table("bcg")
vaccinated <- arm(bcg$BCGTB, bcg$BCGVacc)
controls <- arm(bcg$NoVaccTB, bcg$NoVacc)

sleep <- read_table("sleepstudy")
slopes <- sapply(split(sleep, sleep$Subject), function(rows) {
  coef(summary(lm(Reaction ~ Days, rows)))["Days", 1:2]
})

write_cases(
  "metafor", "metafor",
  "rma by REML, with its predict and confint. tau and i_squared have their limits after them.",
  list(
    bcg = pool(vaccinated[, 1] - controls[, 1], vaccinated[, 2] + controls[, 2]),
    sleepstudy = pool(slopes[1, ], slopes[2, ]^2),
    chance_agreement = pool(c(0.5, 0.55, 0.4), c(0.04, 0.1, 0.2))
  )
)
