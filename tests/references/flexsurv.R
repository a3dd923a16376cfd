source("common.R")
suppressMessages(library(flexsurv))

deaths <- read_table("deaths")
formula <- Surv(years, status) ~ treated + node4
control <- list(reltol = 1e-15, maxit = 5000)
patient <- data.frame(treated = 1, node4 = 0)
times <- c(0.5, 3, 20)

fields <- function(fit, latency, ...) {
  read <- function(...) summary(fit, patient, ci = FALSE, tidy = TRUE, ...)$est
  list(
    latency = latency, ...,
    loglik = fit$loglik,
    estimates = as.list(fit$res.t[, "est"]),
    std_errors = as.list(fit$res.t[, "se"]),
    times = times,
    survival = read(t = times),
    hazard = read(t = times, type = "hazard"),
    rmst = read(t = times, type = "rmst"),
    quantile = read(type = "quantile", quantiles = 0.25)
  )
}
plain <- function(dist, latency, ...) {
  fields(flexsurvreg(formula, data = deaths, dist = dist, control = control, ...), latency)
}
spline <- function(...) flexsurvspline(formula, data = deaths, control = control, ...)

weighted <- coxph(formula, deaths, weights = weight, robust = TRUE)
write_cases(
  "flexsurv", c("flexsurv", "survival"),
  "Models without cure. Predictions are for treated = 1 and node4 = 0, and the quantile is at 0.25.",
  list(
    exponential = plain("exp", "exponential(treated, node4)"),
    gompertz = plain("gompertz", "gompertz(treated, node4)"),
    gompertz_shape = plain(
      "gompertz", "gompertz(treated, node4, shape='node4')", anc = list(shape = ~node4)
    ),
    gamma = plain("gamma", "gamma(treated, node4)"),
    gamma_shape = plain("gamma", "gamma(treated, node4, shape='node4')", anc = list(shape = ~node4)),
    gengamma = plain("gengamma", "gengamma(treated, node4)"),
    gengamma_shape = plain(
      "gengamma", "gengamma(treated, node4, shape='node4')", anc = list(sigma = ~node4)
    ),
    flexible = fields(spline(k = 2), "flexible(treated, node4)"),
    flexible_shape = fields(
      spline(k = 1, anc = list(gamma1 = ~node4)), "flexible(treated, node4, df=2, shape='node4')"
    ),
    flexible_background = fields(
      flexsurvspline(formula, data = deaths, k = 2, bhazard = other, control = control),
      "flexible(treated, node4)",
      background = "other"
    ),
    weighted_cox = list(
      estimates = as.list(coef(weighted)), std_errors = as.list(sqrt(diag(vcov(weighted))))
    )
  )
)
