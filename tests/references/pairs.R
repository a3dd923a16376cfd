source("common.R")
suppressMessages(library(lme4))

table <- read_table("pairs")
columns <- setdiff(names(table), c("y", "study"))

score <- function(column) {
  rows <- data.frame(yes = table$y, no = 1 - table$y, pair = table[[column]], study = table$study)
  cells <- aggregate(cbind(yes, no) ~ pair + study, rows, sum)
  deviance <- glmer(
    cbind(yes, no) ~ pair + (pair | study), cells, binomial, glmerControl(tolPwrss = 1e-13),
    devFunOnly = TRUE
  )
  pooled <- coef(glm(cbind(yes, no) ~ pair, binomial, cells))
  # The Cholesky factor is left unbounded, so that no search sticks at a variance of zero.
  starts <- list(c(1, 0, 1), c(0.5, -0.5, 0.1), c(0.5, 0.5, 0.1), c(0.1, 0, 0.5))
  least <- min(sapply(starts, function(theta) {
    minqa::bobyqa(c(theta, pooled), deviance, control = list(rhobeg = 0.2, rhoend = 1e-8))$fval
  }))
  -least / 2 - sum(lchoose(cells$yes + cells$no, cells$yes))
}

write_cases(
  "pairs", "lme4",
  paste(
    "The Laplace log-likelihood of y ~ pair + (pair | study) for each column: the best of four",
    "starts, with tolPwrss=1e-13 and rhoend=1e-8."
  ),
  sapply(columns, score, simplify = FALSE)
)

# Some of the table, laid out as glmmPen's basal.RData is.
some <- table[seq(1, nrow(table), 30), ]
basal <- list(y = some$y, group = some$study, X = scale(as.matrix(some[columns[1:3]])))
save(basal, file = "pairs.RData")
