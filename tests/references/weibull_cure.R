source("common.R")

colon <- read_table("colon")
covariates <- as.matrix(colon[c("treated", "sex", "age")])
x <- cbind(Intercept = 1, covariates)
parts <- function(par) {
  named <- function(values) as.list(setNames(values, colnames(x)))
  list(incidence = named(par[1:4]), latency = named(par[5:8]), log_shape = par[9])
}
uncured <- function(par) plogis(c(x %*% par[1:4]))
weibull_scale <- function(par) exp(-c(x %*% par[5:8]) / exp(par[9]))

loss <- function(par) {
  p <- uncured(par)
  density <- dweibull(colon$years, exp(par[9]), weibull_scale(par))
  failed <- pweibull(colon$years, exp(par[9]), weibull_scale(par))
  -sum(log(ifelse(colon$status == 1, p * density, 1 - p * failed)))
}

steps <- list(parscale = c(rep(c(0.1, 0.1, 0.1, 0.005), 2), 0.05))
best <- polish(optim(numeric(9), loss, method = "BFGS", control = steps)$par, function(par) {
  numDeriv::grad(loss, par, method.args = list(eps = 1e-3, zero.tol = Inf))
})
information <- numDeriv::hessian(loss, best, method.args = list(eps = 1e-3, d = 0, zero.tol = Inf))
times <- c(0.25, 0.5, 1, 2, 5)
latency <- function(i) pweibull(times, exp(best[9]), weibull_scale(best)[i], lower.tail = FALSE)

write_cases(
  "weibull_cure", "numDeriv",
  "optim, then Newton's steps, on a logistic incidence and a Weibull proportional hazards latency.",
  list(colon = list(
    data = "colon",
    coefficients = parts(best),
    observed_information_se = parts(sqrt(diag(solve(information)))),
    loglik = -loss(best),
    times = times,
    predictions = cure_predictions(covariates, function(i) uncured(best)[i], latency)
  ))
)
