# Writes terms.json: R's design matrix for each line of terms.txt, on the rows of terms.csv.
suppressMessages({library(splines); library(survival); library(lme4)})
icuSetCollate(locale = "en_US")
data <- read.csv("terms.csv", colClasses = c(text = "character"))
data$stage <- factor(data$stage, c("I", "II", "III", "IV"))
beyond <- transform(data[1:2, ], x = c(-4, 3.5), age = c(20, 95), zeros = c(-1, 9))

listed <- function(items) paste0("[", paste(items, collapse = ","), "]")
columns <- function(m) listed(apply(m, 2, function(v) listed(sprintf("%.11g", v + 0))))
quoted <- function(text) encodeString(text, quote = '"')
without_intercept <- function(m) m[, colnames(m) != "(Intercept)", drop = FALSE]

entry <- function(term) {
  frame <- model.frame(as.formula(paste("~", term)), data, drop.unused.levels = TRUE)
  terms <- terms(frame)
  fields <- c(
    dropped = listed(na.action(frame) - 1),
    levels = listed(quoted(replace(l <- as.character(levels(frame[[1]])), is.na(l), "NA"))),
    columns = columns(without_intercept(model.matrix(terms, frame)))
  )
  # R keeps the state only of an outermost curve.
  if (grepl("^(0 \\+ |\\w+::)?(bs|ns|nsk|poly)\\([a-z]+[,)][^[]*$", term))
    fields["beyond"] <- columns(without_intercept(model.matrix(terms, beyond)))
  paste0(quoted(term), ":{", paste0(quoted(names(fields)), ":", fields, collapse = ","), "}")
}

software <- paste0(
  R.version.string, ", survival ", packageVersion("survival"), ", lme4 ", packageVersion("lme4")
)
entries <- suppressWarnings(vapply(readLines("terms.txt"), entry, ""))
writeLines(
  c(paste0('{"software":', quoted(software), ',"terms":{'), paste(entries, collapse = ",\n"), "}}"),
  "terms.json"
)
