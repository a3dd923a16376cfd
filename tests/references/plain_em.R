# Semiparametric mixture cure models by a plain EM around glm and coxph. This is not smcure, which
# conda-forge lacks; the script first checks that it gives smcure's recorded answers.
source("common.R")
library(survival)

# Breslow's jump and cumulative hazard at each row's time. Nobody uncured outlasts the last event.
breslow <- function(time, event, risk) {
  at <- sort(unique(time[event == 1]))
  jumps <- sapply(at, function(t) sum(event[time == t]) / sum(risk[time >= t]))
  cumulative <- function(t) ifelse(t > max(at), Inf, c(0, cumsum(jumps))[findInterval(t, at) + 1])
  list(jump = jumps[match(time, at)], cumulative = cumulative)
}

# `latency` takes each row's chance of being uncured, and gives coefficients and survival.
em <- function(z, event, link, latency) {
  w <- event
  for (iteration in 1:5000) {
    incidence <- glm.fit(
      cbind(Intercept = 1, z), w, family = quasibinomial(link), control = list(epsilon = 1e-14)
    )
    p <- incidence$fitted.values
    fit <- latency(w)
    before <- w
    w <- ifelse(event == 1, 1, p * fit$survival / (1 - p + p * fit$survival))
    if (max(abs(w - before)) < 1e-11) {
      fit$coefficients <- list(incidence = as.list(coef(incidence)), latency = as.list(fit$beta))
      return(c(fit, list(p = p)))
    }
  }
  stop("The EM did not converge.")
}

cox_case <- function(table, time_name, event_name, terms, link, times) {
  time <- table[[time_name]]
  event <- table[[event_name]]
  x <- as.matrix(table[terms])
  fit <- em(x, event, link, function(w) {
    formula <- Surv(time, event) ~ x + offset(log(w))
    cox <- coxph(formula, subset = w > 0, ties = "breslow", eps = 1e-11)
    risk <- exp(c(x %*% coef(cox)))
    baseline <- breslow(time, event, w * risk)
    list(
      beta = setNames(coef(cox), terms), risk = risk, baseline = baseline,
      survival = exp(-baseline$cumulative(time) * risk)
    )
  })
  likelihood <- with(
    fit, ifelse(event == 1, p * baseline$jump * risk * survival, 1 - p + p * survival)
  )
  baseline <- exp(-fit$baseline$cumulative(times))
  list(
    n = nrow(table),
    model = list(
      link = link, time = time_name, event = event_name, incidence_terms = terms,
      latency_terms = terms
    ),
    coefficients = fit$coefficients,
    loglik = sum(log(likelihood)),
    times = times,
    baseline_survival_at_x_zero = baseline,
    predictions = cure_predictions(x, function(i) fit$p[i], function(i) baseline^fit$risk[i])
  )
}

# Zhang and Peng (2007), for one column of 0 and 1. Gehan's loss is then piecewise linear in one
# coefficient, so its exact minimiser is a weighted quantile of the differences in log time.
aft_case <- function(table, time_name, event_name, term) {
  y <- log(table[[time_name]])
  event <- table[[event_name]]
  x <- table[[term]]
  pairs <- subset(expand.grid(i = which(event == 1), j = seq_along(y)), x[i] != x[j])
  pairs <- transform(pairs, corner = (y[j] - y[i]) / (x[j] - x[i]), falls = x[j] > x[i])
  pairs <- pairs[order(pairs$corner), ]
  fit <- em(as.matrix(table[term]), event, "logit", function(w) {
    slope <- cumsum(w[pairs$j]) - sum(w[pairs$j[pairs$falls]])
    beta <- pairs$corner[which(slope >= 0)[1]]
    # Two residuals tie at the minimiser. They are ordered as for a coefficient just nearer zero.
    residuals <- y - beta * (1 - 1e-9) * x
    survival <- exp(-breslow(residuals, event, w)$cumulative(residuals))
    list(beta = setNames(beta, term), survival = survival)
  })
  list(coefficients = fit$coefficients)
}

bmt <- transform(read_table("bmt"), dfs_time = t, dfs_event = d)
smcure <- jsonlite::read_json("recorded/smcure.json", simplifyVector = TRUE)$cases$bmt_p3
again <- with(smcure$model, cox_case(bmt, time, event, latency_terms, link, smcure$times))
compared <- c("coefficients", "loglik", "baseline_survival_at_x_zero")
stopifnot(max(abs(unlist(again[compared]) - unlist(smcure[compared]))) < 1e-6)

colon <- read_table("colon")
on_colon <- function(link) {
  fit <- cox_case(colon, "years", "status", c("treated", "sex", "age"), link, c(0.5, 1, 2, 5))
  c(data = "colon", fit)
}
write_cases(
  "plain_em", "survival",
  paste(
    "A plain EM around glm and coxph, with Breslow's ties and the zero tail, until no chance of",
    "being uncured moves by 1e-11. The aft case minimises Gehan's loss exactly."
  ),
  list(
    logit = on_colon("logit"),
    probit = on_colon("probit"),
    cloglog = on_colon("cloglog"),
    aft = c(data = "colon", aft_case(colon, "years", "status", "treated"))
  )
)
