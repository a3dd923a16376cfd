source("common.R")
suppressMessages(library(mmrm))

optimizer <- function(par, fn, gr, ...) {
  par <- polish(nlminb(par, fn, gr, control = list(iter.max = 1000, eval.max = 2000))$par, gr)
  list(par = par, objective = fn(par), convergence = 0, message = NULL)
}

# `joint` matches the names of the coefficients that the F test takes.
mmrm_case <- function(data, formula, residual, joint, reml = TRUE, weights = NULL) {
  table <- read_table(data)
  table$id <- factor(table$id)
  fit_by <- function(...) {
    mmrm(
      as.formula(paste(formula, "+", residual)), table,
      weights = if (!is.null(weights)) table[[weights]], reml = reml, optimizer_fun = optimizer, ...
    )
  }
  tests <- function(fit) {
    rows <- coef(summary(fit))
    f <- df_md(fit, diag(nrow(rows))[grepl(joint, rownames(rows)), ])
    list(std_errors = rows[, 2], df = rows[, 3], F = f$f_stat, df_denom = f$denom_df, p = f$p_val)
  }
  fit <- fit_by()
  covariance <- VarCorr(fit)
  list(
    data = data, formula = formula, residual = residual, reml = reml, weights = weights,
    loglik = c(logLik(fit)), names = names(coef(fit)), coefficients = unname(coef(fit)),
    joint = grep(joint, names(coef(fit)), value = TRUE),
    cov_resid = unname(if (is.list(covariance)) do.call(rbind, covariance) else covariance),
    normalized = head(residuals(fit, type = "normalized"), 8),
    satterthwaite = tests(fit),
    "kenward-roger" = if (reml) {
      tests(fit_by(method = "Kenward-Roger", vcov = "Kenward-Roger-Linear"))
    }
  )
}

models <- list(
  depression = c("y ~ baseline + drug + treatment * visit", "treatment"),
  jaws = c("y ~ Sex * age", "Sex"),
  milk = c("y ~ Diet * visit", ":")
)
cases <- list()
add <- function(name, data, residual, ...) {
  model <- models[[data]]
  cases[[paste(data, name)]] <<- mmrm_case(data, model[1], residual, model[2], ...)
}
for (data in names(models)) {
  for (kind in c("us", "ar1", "cs", "toep")) add(kind, data, paste0(kind, "(visit | id)"))
}
for (kind in c("ar1h", "csh", "toeph")) add(kind, "depression", paste0(kind, "(visit | id)"))
add("us by arm", "depression", "us(visit | treatment / id)")
add("ar1 by arm", "milk", "ar1(visit | Diet / id)")
add("us weighted", "depression", "us(visit | id)", weights = "w")
add("us ML", "depression", "us(visit | id)", reml = FALSE)
add("toep ML", "milk", "toep(visit | id)", reml = FALSE)

write_cases("mmrm", "mmrm", "Models for repeated measures, polished by Newton's steps.", cases)
