source("common.R")
suppressMessages({
  library(glmnet)
  library(survival)
})

table <- read_table("follow_up")
x <- as.matrix(table[grep("^x", names(table))])
lambdas <- c(0.1, 0.03, 0.01)
plain <- Surv(table$stop, table$event)
late <- stratifySurv(Surv(table$start, table$stop, table$event), table$site)

case <- function(y, formula, ties, alpha = 1, weights = NULL) {
  fit <- glmnet(
    x, y, "cox",
    weights = if (!is.null(weights)) table[[weights]], alpha = alpha, lambda = lambdas,
    cox.ties = ties, control = list(thresh = 1e-20)
  )
  list(
    formula = formula, ties = ties, l1_ratio = alpha, freq_weights = weights,
    lambdas = lambdas, coefficients = t(unname(as.matrix(coef(fit))))
  )
}

write_cases(
  "glmnet_cox", "glmnet", "Penalized Cox models of the table follow_up, with thresh=1e-20.",
  list(
    lasso = case(plain, "Surv(stop, event) ~ cols(x)", "efron"),
    weighted = case(plain, "Surv(stop, event) ~ cols(x)", "breslow", weights = "copies"),
    stratified = case(late, "Surv(start, stop, event) ~ cols(x) + strata(site)", "efron"),
    elastic = case(late, "Surv(start, stop, event) ~ cols(x) + strata(site)", "breslow", 0.5),
    ridge = case(plain, "Surv(stop, event) ~ cols(x)", "efron", 0)
  )
)
